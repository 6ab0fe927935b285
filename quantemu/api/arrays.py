"""Taking arrays from the caller and allocating results."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType
from quantemu.layouts import Shape
from quantemu.tensor import Tensor, as_dtype, as_tensor, required


def input_tensor(value: Any, name: str, dtype: Any = None) -> Tensor:
    """Return a required array or NzWeight as a tensor. `dtype`, the caller's `<name>_dtype`, names uint8 codes."""
    return required(as_tensor(value, name, None if dtype is None else as_dtype(dtype, f"{name}_dtype")), name)


def numbers_as(value: Any, name: str, dtype: DType) -> Any:
    """Turn Python numbers, lists and float64 arrays, which no operator takes, into `dtype`. Pass on the rest."""
    if not isinstance(value, int | float | list | tuple) and getattr(value, "dtype", None) != np.float64:
        return value
    try:
        numbers = np.asarray(value)
    except ValueError:
        raise AclnnError(f"{name} must be a rectangular array, got {value!r:.60}") from None
    if numbers.dtype.kind not in "iuf":
        raise AclnnError(f"{name} must hold numbers, got {value!r:.60}")
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        converted = numbers.astype(ELEMENTS[dtype].array_type)
    if converted.dtype.kind in "iu" and not np.array_equal(converted, numbers):
        raise AclnnError(f"{name} must hold {ELEMENTS[dtype].name} values, got {value!r:.60}")
    return converted


def allocate(shape: Shape, dtype: DType, zeros: bool = False) -> tuple[NDArray[Any], Tensor]:
    """Return a new result array, with one value to an element, and the tensor that writes to it."""
    if prod(filter(None, shape)) >= 2**60:
        raise MemoryError(f"a result of shape {shape} is too large to allocate")
    array = (np.zeros if zeros else np.empty)(shape, ELEMENTS[dtype].array_type)
    return array, required(as_tensor(array, "out", dtype), "out")

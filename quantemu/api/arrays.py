"""Taking arrays from the caller."""

from typing import Any

import numpy as np

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType
from quantemu.ops.checks import given_tensor
from quantemu.ops.plan import exact_arithmetic
from quantemu.tensor import Tensor, as_dtype

_PYTHON_VALUES = (int, float, list, tuple)
_FLOAT64 = np.dtype(np.float64)


def input_tensor(value: Any, name: str, dtype: Any = None) -> Tensor:
    """Return a required array or NzWeight as a tensor. `dtype`, the caller's `<name>_dtype`, names uint8 codes."""
    return given_tensor(value, name, None if dtype is None else as_dtype(dtype, f"{name}_dtype"))


def numbers_as(value: Any, name: str, dtype: DType) -> Any:
    """Turn Python numbers, lists and float64 arrays, which no operator takes, into `dtype`. Pass on the rest."""
    if not isinstance(value, _PYTHON_VALUES) and not (isinstance(value, np.ndarray) and value.dtype == _FLOAT64):
        return value
    try:
        numbers = np.asarray(value)
    except ValueError:
        raise AclnnError(f"{name} must be a rectangular array, got {value!r:.60}") from None
    if numbers.dtype.kind not in "iuf":
        raise AclnnError(f"{name} must hold numbers, got {value!r:.60}")
    with exact_arithmetic():
        converted = numbers.astype(ELEMENTS[dtype].array_type)
    if converted.dtype.kind in "iu" and not np.array_equal(converted, numbers):
        raise AclnnError(f"{name} must hold {ELEMENTS[dtype].name} values, got {value!r:.60}")
    return converted

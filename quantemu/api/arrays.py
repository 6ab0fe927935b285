"""Taking arrays from the caller, and giving them back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, FP32, INT64, DType
from quantemu.ops.operator import Operator
from quantemu.ops.plan import Result, exact_arithmetic
from quantemu.tensor import Tensor, as_dtype, as_tensor, pending_nz, required

_PYTHON_VALUES = (int, float, list, tuple)
_FLOAT64 = np.dtype(np.float64)


def computed(operator: Operator, **arguments: Any) -> tuple[Any, ...]:
    """Run a call into new arrays that hold one value to an element. An output may be named by its dtype."""
    plan = operator.plan(arguments, allocate=True)
    return tuple(map(Result.logical, plan.checked.results.values(), plan.compute()))


def input_tensor(value: Any, name: str, dtype: Any = None) -> Tensor:
    """Return a required array or NzWeight as a tensor. `dtype`, the caller's `<name>_dtype`, names uint8 codes."""
    tensor = as_tensor(value, name, None if dtype is None else as_dtype(dtype, f"{name}_dtype")) or required(None, name)
    if dtype is not None and tensor.desc.is_four_bit and isinstance(value, np.ndarray) and value.dtype == np.uint8:
        # Packed bytes would lose every second value in silence.
        distinct = np.asarray(value)[tuple(slice(None if stride else 1) for stride in value.strides)]
        if (highest := distinct.max(initial=0)) > 0xF:
            raise AclnnError(
                f"{name} must hold one 4-bit code, 0 to 15, in each element, got {highest}; "
                "unpack_int4 and unpack_fp4 separate packed ones"
            )
    return tensor


def as_if_nz(weight: Tensor) -> Tensor:
    """Let an array stand for an NZ weight. The kernels read it by its strides, so it needn't be converted."""
    return weight if weight.desc.is_nz else Tensor(pending_nz(weight.desc, weight.shape), weight.data)


def reshaped(tensor: Tensor, name: str, *shape: int) -> Tensor:
    return input_tensor(tensor.array(name).reshape(shape), name)


def at_least_1d(tensor: Tensor, name: str) -> Tensor:
    return tensor if tensor.desc.shape else reshaped(tensor, name, 1)


def is_numbers(value: Any) -> bool:
    """Whether `value` is Python numbers, lists of them or a float64 array, none of which an operator takes."""
    return isinstance(value, _PYTHON_VALUES) or (isinstance(value, np.ndarray) and value.dtype == _FLOAT64)


def _numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        numbers = np.asarray(value)
    except ValueError:
        raise AclnnError(f"{name} must be a rectangular array, got {value!r:.60}") from None
    if numbers.dtype.kind not in "iuf":
        raise AclnnError(f"{name} must hold Python numbers or be an array, got {value!r:.60}")
    return numbers


def is_python_integers(value: Any, name: str) -> bool:
    """Whether `value` is an integer, or lists of them to any depth."""
    return isinstance(value, _PYTHON_VALUES) and _numbers(value, name).dtype.kind != "f"


def refuse_integer_bias(bias: Any) -> None:
    """Python integers don't say which bias they are, in a mode that takes both."""
    if np.any(bias):
        raise AclnnError(
            "bias must say which it is, since this mode takes both: floats such as [1.0], added to the result, or an "
            f"int32 array, added to the sum before it is scaled; got the Python integers {bias!r:.60}"
        )


def numbers_as(value: Any, name: str, dtype: DType, may_vanish: bool = True) -> Any:
    """Turn Python numbers, lists and float64 arrays into `dtype`. Pass on the rest.

    A number must not round to infinity, nor to zero unless it `may_vanish`.
    """
    if not is_numbers(value):
        return value
    numbers, element = _numbers(value, name), ELEMENTS[dtype]
    with exact_arithmetic():
        converted = numbers.astype(element.array_type)
        lost = converted != numbers if converted.dtype.kind in "iu" else np.isinf(converted) != np.isinf(numbers)
        if not may_vanish:
            lost |= (converted == 0) != (numbers == 0)
    if lost.any():
        raise AclnnError(f"{name} must hold {element.name} values, got {numbers[lost][0]}")
    return converted


def numbers_tensor(value: Any, name: str, dtype: DType = FP32) -> Tensor | None:
    """Return an optional argument, in which Python numbers stand for `dtype`."""
    return as_tensor(numbers_as(value, name, dtype), name)


def group_tensor(value: Any, name: str) -> Tensor:
    """Return a group list of any integers as int64."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.dtype != np.int64:
        value = value.tolist()
    return input_tensor(numbers_as(value, name, INT64), name)

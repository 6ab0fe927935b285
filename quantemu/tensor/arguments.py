"""Python values as operator arguments. A value of the wrong type raises an AclnnError that names the argument."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, UINT8, DType
from quantemu.layouts import pack_group_size
from quantemu.tensor.data import Tensor
from quantemu.tensor.descriptor import DTYPES_BY_NAME, describe_array, dtype_of
from quantemu.tensor.weight import NzWeight


@dataclass(frozen=True)
class MalformedTensor:
    """What aclCreateTensor makes of nonsense. None would pass for an absent optional tensor; this fails phase 1."""

    fault: str


TensorLike: TypeAlias = Tensor | MalformedTensor | NzWeight | NDArray[Any] | None
T = TypeVar("T")

_SHORT_NAMES = {"fp32": FP32, "fp16": FP16, "bf16": BF16, "hif8": HIF8, "e4m3": E4M3, "e5m2": E5M2}
_SHORT_NAMES |= {"e8m0": E8M0, "e2m1": E2M1, "e1m2": E1M2}
_DTYPE_NAMES = DTYPES_BY_NAME | _SHORT_NAMES | {dtype.name.lower(): dtype for dtype in ELEMENTS}


_UNDEFINED = DType.ACL_DT_UNDEFINED


def _wrong_type(name: str, wanted: str, value: object) -> AclnnError:
    kind = type(value)
    package = "" if kind.__module__ == "builtins" else f"{kind.__module__.partition('.')[0]}."
    return AclnnError(f"{name} must be {wanted}, got {package}{kind.__name__} {value!r:.60}")


def required(value: T | None, name: str, status: Status = Status.ACLNN_ERR_PARAM_NULLPTR) -> T:
    """Return `value`, or raise the null-pointer error."""
    if value is None:
        raise AclnnError(f"{name} is required, got None", status)
    return value


def as_tensor(value: Any, name: str, dtype: DType | None = None) -> Tensor | None:
    """Accept a descriptor, an array, an NzWeight or None. `dtype` says what an array of uint8 codes holds."""
    if value is None:
        return None
    kind = type(value)
    if kind is Tensor:
        tensor: Tensor = value
    elif kind is np.ndarray:
        tensor = Tensor(describe_array(value.dtype, value.shape, value.strides), value)
        if tensor.desc.dtype < 0:
            raise AclnnError(f"{name} must have a dtype that aclnn knows, got {value.dtype}")
    elif kind is NzWeight:
        tensor = Tensor(value.desc, value.data)
    elif isinstance(value, np.ndarray | np.generic):
        return as_tensor(np.asarray(value), name, dtype)
    elif kind is MalformedTensor:
        raise AclnnError(f"{name} is malformed: aclCreateTensor's {value.fault}")
    else:
        raise _wrong_type(name, "an aclTensor, a NumPy array or an NzWeight", value)
    if dtype is None or tensor.dtype is dtype:
        return tensor
    if kind is not np.ndarray or tensor.dtype is not UINT8 or ELEMENTS[dtype].bits > 8:
        raise AclnnError(f"{name} must be {dtype.name}, or an array of its uint8 codes, got {tensor.dtype.name}")
    return Tensor(describe_array(value.dtype, value.shape, value.strides, dtype), value)


def as_tensor_list(value: Any, name: str) -> list[Tensor | None] | None:
    """Accept an aclTensorList, a plain sequence or None."""
    if value is None:
        return None
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise _wrong_type(name, "a list of tensors", value)
    return [as_tensor(item, f"{name}[{index}]") for index, item in enumerate(value)]


def as_int(value: Any, name: str) -> int:
    """Accept an int64."""
    try:
        number = operator.index(value)
    except TypeError:
        raise _wrong_type(name, "an integer", value) from None
    if not -(2**63) <= number < 2**63:
        raise AclnnError(f"{name} must fit in 64 bits, got an integer of {number.bit_length()}")
    return number


def as_ints(value: Any, name: str) -> tuple[int, ...]:
    """Accept an aclIntArray or a plain sequence of int64."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, tuple | list | range):
        raise _wrong_type(name, "a sequence of integers", value)
    return tuple([as_int(item, name) for item in value])


def as_group_size(value: Any, name: str) -> int:
    """Accept a packed groupSize, or its fields (gM, gN, gK)."""
    if isinstance(value, int | np.integer):
        return as_int(value, name)
    fields = as_ints(value, name)
    if len(fields) != 3 or not all(0 <= field <= 0xFFFF for field in fields):
        raise AclnnError(f"{name} must be [gM, gN, gK], each from 0 to 65535, got {list(fields)}")
    return pack_group_size(*fields)


def as_bool(value: Any, name: str) -> bool:
    """Accept a bool, or 0 or 1."""
    if value is True or value is False:
        return bool(value)
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise _wrong_type(name, "a bool", value)
    return bool(value)


def as_float(value: Any, name: str) -> float:
    """Accept a real number."""
    if not isinstance(value, Real):
        raise _wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise AclnnError(f"{name} must fit in a float64, got a larger number") from None


def as_str(value: Any, name: str) -> str | None:
    """Accept a string or None."""
    if value is not None and not isinstance(value, str):
        raise _wrong_type(name, "a string", value)
    return value


def as_dtype(value: Any, name: str) -> DType:
    """Accept an ACL_* constant or its number, a NumPy, ml_dtypes or en_dtypes type, or a name such as "bf16"."""
    dtype = _UNDEFINED
    if type(value) is DType:
        dtype = value
    elif isinstance(value, str):
        dtype = _DTYPE_NAMES.get(value.lower(), dtype)
    elif isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        dtype = DType(int(value)) if value in ELEMENTS else dtype
    elif isinstance(value, np.dtype):
        dtype = dtype_of(value)
    elif isinstance(value, type):
        dtype = DTYPES_BY_NAME.get(value.__name__, dtype) if issubclass(value, np.generic) else dtype
    if dtype not in ELEMENTS:
        raise _wrong_type(name, 'a dtype, such as np.float16, "bfloat16" or ACL_INT8', value)
    return dtype

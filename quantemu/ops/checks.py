"""Phase-1 checks that many operators share. Each names the argument, the rule and the value seen."""

from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.layouts import BLOCKED_FORMATS, Shape
from quantemu.ops.plan import exact_arithmetic
from quantemu.tensor import Tensor, TensorDesc, as_float, as_int, as_tensor, required

T = TypeVar("T")
Described = Tensor | TensorDesc


def listed(choices: Collection[Any]) -> str:
    """Return "a, b or c", with constants by name."""
    *others, last = (getattr(choice, "name", repr(choice)) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else str(last)


def not_emulated(what: str, why: str) -> AclnnError:
    """Return the error for a call that the chip takes and the emulator leaves out."""
    return AclnnError(f"{what} is legal on the chip but is not emulated: {why}", Status.ACLNN_ERR_RUNTIME_ERROR)


def given_tensor(value: Any, name: str, dtype: DType | None = None) -> Tensor:
    """Return a required argument as a tensor. `dtype` says what an array of uint8 codes holds."""
    return as_tensor(value, name, dtype) or required(None, name)


def as_float32(value: Any, name: str) -> float:
    """Return a number as a C float parameter would receive it."""
    if type(value) is float and value == 0:
        return 0.0
    with exact_arithmetic():
        return float(np.float32(as_float(value, name)))


def as_axis(value: Any, tensor: Described, name: str) -> int:
    """Return the `axis` argument counted from the first axis of `tensor`, which is called `name`."""
    axis, rank = as_int(value, "axis"), tensor.ndim
    if not -rank <= axis < rank:
        raise AclnnError(f"axis must be {-rank} to {rank - 1} for {name} of shape {tensor.shape}, got {axis}")
    return axis % rank


def check_choice(value: T, name: str, choices: Collection[T], when: str = "") -> T:
    """Return `value` if it is one of `choices`. `when` is the circumstance that limits them, such as "on A2"."""
    if value not in choices:
        raise AclnnError(f"{name} must be {listed(choices)}{when and ' '}{when}, got {listed([value])}")
    return value


def check_dtype(tensor: Described, name: str, dtypes: Collection[DType], when: str = "") -> None:
    if tensor.dtype not in dtypes:
        check_choice(tensor.dtype, f"the dtype of {name}", dtypes, when)


def check_rank(tensor: Described, name: str, lowest: int, highest: int | None = None) -> None:
    highest = lowest if highest is None else highest
    if not lowest <= len(tensor.shape) <= highest:
        ranks = lowest if lowest == highest else f"{lowest} to {highest}"
        raise AclnnError(f"{name} must have rank {ranks}, got shape {tensor.shape}")


def check_shape(tensor: Described, name: str, shape: Shape, meaning: str = "") -> None:
    if tensor.shape != shape:
        raise AclnnError(f"{name} must have shape {meaning}{meaning and ' = '}{shape}, got {tensor.shape}")


def check_storage(tensor: Described, name: str, shape: Shape, when: str = "") -> None:
    if tensor.storage_shape != shape:
        raise AclnnError(f"{name} must have storage shape {shape}{when and ' '}{when}, got {tensor.storage_shape}")


def check_format(tensor: Described, name: str, *formats: Format) -> None:
    if tensor.format not in formats:
        check_choice(tensor.format, f"the format of {name}", formats)


def check_unblocked(tensor: Described, name: str) -> None:
    """Refuse FRACTAL_NZ and its kin. Plain labels, such as NCL, count as ND."""
    if tensor.format in BLOCKED_FORMATS:
        raise AclnnError(f"the format of {name} must be ACL_FORMAT_ND, got {tensor.format.name}")


def check_not_empty(tensor: Described, name: str) -> None:
    if not tensor.size:
        raise AclnnError(f"{name} must not be empty, got shape {tensor.shape}")


def check_contiguous(tensor: TensorDesc, name: str) -> None:
    """Refuse a strided descriptor. A bare array is read by logical index, so its strides don't matter."""
    if not (tensor.from_numpy or tensor.is_contiguous):
        raise AclnnError(f"{name} must be contiguous, got shape {tensor.shape} with strides {tensor.strides}")

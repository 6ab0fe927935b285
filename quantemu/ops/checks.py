"""Phase-1 checks that many operators share. Each names the argument, the rule and the value seen."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.layouts import BLOCKED_FORMATS, Shape
from quantemu.ops.plan import exact_arithmetic
from quantemu.tensor import Tensor, TensorDesc, as_float, as_int

T = TypeVar("T")
Described = Tensor | TensorDesc


def listed(choices: Collection[Any]) -> str:
    """Return "a, b or c", with constants by name."""
    *others, last = (getattr(choice, "name", repr(choice)) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else str(last)


def not_emulated(what: str, why: str) -> AclnnError:
    """Return the error for a call that the chip takes and the emulator leaves out."""
    return AclnnError(f"{what} is legal on the chip but is not emulated: {why}", Status.ACLNN_ERR_RUNTIME_ERROR)


def as_float32(value: Any, name: str) -> float:
    """Return a number as a C float parameter would receive it."""
    with exact_arithmetic():
        return float(np.float32(as_float(value, name)))


def as_axis(value: Any, tensor: Described, name: str, argument: str = "axis") -> int:
    """Return an axis counted from the first one of `tensor`, which is called `name`."""
    axis, rank = as_int(value, argument), tensor.ndim
    check_range(axis, argument, -rank, rank - 1, f"for {name} of shape {tensor.shape}")
    return axis % rank


def _refusal(name: str, rule: str, when: str, seen: object) -> AclnnError:
    return AclnnError(f"{name} must be {rule}{when and ' '}{when}, got {seen}")


def check_choice(value: T, name: str, choices: Collection[T], when: str = "") -> T:
    """Return `value` if it is one of `choices`. `when` is the circumstance that limits them, such as "on A2"."""
    if value not in choices:
        raise _refusal(name, listed(choices), when, listed([value]))
    return value


def check_range(value: float, name: str, lowest: int | None, highest: int | None = None, when: str = "") -> None:
    """None is no bound."""
    if not (value if lowest is None else lowest) <= value <= (value if highest is None else highest):
        rule = (
            f"at least {lowest}"
            if highest is None
            else f"at most {highest}"
            if lowest is None
            else f"{lowest} to {highest}"
        )
        raise _refusal(name, rule, when, f"{value:g}" if isinstance(value, float) else value)


def check_multiple(size: int, name: str, multiple: int, when: str = "") -> None:
    if size % multiple:
        raise _refusal(name, f"a multiple of {multiple}", when, size)


def check_absent(value: object, name: str, when: str, status: Status = Status.ACLNN_ERR_PARAM_INVALID) -> None:
    """Refuse a tensor, or a list that is not empty."""
    if value:
        seen = ", ".join(map(str, value)) if isinstance(value, tuple) else value
        raise AclnnError(f"{name} must be None {when}, got {seen!s:.80}", status)


def choose_by_dtypes(
    modes: list[T], dtypes: Mapping[str, DType | None], choices: Callable[[T, str], Collection[Any]], when: str
) -> T:
    """Return the first mode whose `choices` have all `dtypes`, or blame the argument that rules out the last."""
    for name, dtype in dtypes.items():
        if not (fitting := [mode for mode in modes if dtype in choices(mode, name)]):
            wanted = listed(dict.fromkeys(choice for mode in modes for choice in choices(mode, name)))
            raise AclnnError(f"{name} must be {wanted} {when}; got {listed([dtype])}")
        if len(fitting) < len(modes):
            when += f", {name} is {listed([dtype])}"
        modes = fitting
    return modes[0]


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


def check_storage(tensor: TensorDesc, name: str, shape: Shape, when: str = "") -> None:
    """An array that stands for an NZ tensor has no storage shape, and passes."""
    if tensor.storage_shape != shape and not tensor.is_array:
        raise AclnnError(f"{name} must have storage shape {shape}{when and ' '}{when}, got {tensor.storage_shape}")


def check_format(tensor: Described, name: str, *formats: Format) -> None:
    if tensor.format not in formats:
        check_choice(tensor.format, f"the format of {name}", formats)


def check_unblocked(tensor: Described, name: str) -> None:
    """Refuse FRACTAL_NZ and its kin. Plain labels, such as NCL, count as ND."""
    if tensor.format in BLOCKED_FORMATS:
        raise AclnnError(f"the format of {name} must be ACL_FORMAT_ND, got {tensor.format.name}")


def check_nd(tensor: Described | None, name: str, dtypes: Collection[DType], *ranks: int, when: str = "") -> None:
    """Check an ND tensor's dtype, and its rank if that or its two bounds are given. An absent tensor passes."""
    if tensor is not None:
        check_dtype(tensor, name, dtypes, when)
        if ranks:
            check_rank(tensor, name, *ranks)
        check_unblocked(tensor, name)


def check_not_empty(tensor: Described, name: str) -> None:
    if not tensor.size:
        raise AclnnError(f"{name} must not be empty, got shape {tensor.shape}")


def check_contiguous(tensor: TensorDesc, name: str) -> None:
    """Refuse a strided descriptor. A bare array is read by logical index, so its strides don't matter."""
    if not (tensor.from_numpy or tensor.is_contiguous):
        raise AclnnError(f"{name} must be contiguous, got shape {tensor.shape} with strides {tensor.strides}")

"""Creating and destroying tensors, tensor lists and integer arrays."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.ops.plan import warn
from quantemu.tensor import Tensor, TensorLike, as_int, as_ints, describe
from quantemu.tensor.arguments import MalformedTensor

__all__ = [
    "aclCreateIntArray",
    "aclCreateTensor",
    "aclCreateTensorList",
    "aclDestroyIntArray",
    "aclDestroyTensor",
    "aclDestroyTensorList",
]

E = TypeVar("E", bound=IntEnum)

_MOST_AXES = 32  # NumPy's limit, and far above any operator's


def _member(constants: type[E], value: Any, name: str) -> E:
    if type(value) is constants:
        return value
    number = as_int(value, name)
    try:
        return constants(number)
    except ValueError:
        raise AclnnError(f"{name} must be one of the ACL_* constants, got {number}") from None


def _dims(value: Any, name: str) -> tuple[int, ...]:
    dims = as_ints(value, name)
    if len(dims) > _MOST_AXES:
        raise AclnnError(f"{name} must have at most {_MOST_AXES} axes, got {len(dims)}")
    if dims and min(dims) < 0:
        raise AclnnError(f"{name} must not be negative, got {dims}")
    return dims


def attach(tensor: Tensor, buffer: Any, name: str) -> None:
    """Give a descriptor its bytes. Any buffer is legal, but an array of values that nobody converted gets a warning."""
    tensor.point_at(buffer, name)
    desc = tensor.desc
    wider = isinstance(buffer, np.ndarray) and 8 * buffer.itemsize > desc.bits
    if wider and buffer.shape == desc.shape and desc.size and buffer.dtype != np.uint8:
        warn(
            f"{name} is read as raw bytes, not converted: it has the shape {desc.shape} of its {desc.dtype.name} "
            f"tensor, but holds the wider {buffer.dtype}"
        )


def aclCreateTensor(
    viewDims: Sequence[int] | None,
    dataType: int,
    stride: Sequence[int] | None = None,
    offset: int = 0,
    format: int = Format.ACL_FORMAT_ND,
    storageDims: Sequence[int] | None = None,
    tensorData: Any = None,
) -> Tensor | MalformedTensor | None:
    """Describe a tensor in `tensorData`, a buffer of the device's bytes that may be None for phase 1 alone.

    `stride` and `offset` count elements. A `stride` of None means contiguous, and `storageDims` of None means
    `viewDims`. This call only records: arguments that make no sense fail the phase 1 that is given the tensor.
    """
    if viewDims is None:
        return None
    try:
        shape = _dims(viewDims, "viewDims")
        strides = None if stride is None else as_ints(stride, "stride")
        if strides is not None and len(strides) != len(shape):
            raise AclnnError(f"stride must have one entry for each of viewDims {shape}, got {strides}")
        desc = describe(
            _member(DType, dataType, "dataType"),
            shape,
            strides,
            as_int(offset, "offset"),
            _member(Format, format, "format"),
            None if storageDims is None else _dims(storageDims, "storageDims"),
        )
        tensor = Tensor(desc)
        attach(tensor, tensorData, "tensorData")
    except AclnnError as error:
        return MalformedTensor(error.message)
    return tensor


def _snapshot(value: Any) -> Any:
    # Anything that isn't a sequence is passed on, for phase 1 to refuse under its argument's name.
    return tuple(value) if isinstance(value, list | range) else value


def aclCreateTensorList(value: Iterable[TensorLike] | None) -> Any:
    """Make an aclTensorList. A plain sequence works wherever one is expected."""
    return _snapshot(value)


def aclCreateIntArray(value: Iterable[int] | None) -> Any:
    """Make an aclIntArray. A plain sequence works wherever one is expected."""
    return _snapshot(value)


def aclDestroyTensor(tensor: object) -> Status:
    """Succeed, even for None. Python frees the descriptor, and the data is left alone."""
    return Status.ACLNN_SUCCESS


def aclDestroyTensorList(array: object) -> Status:
    """Succeed, as aclDestroyTensor does."""
    return Status.ACLNN_SUCCESS


def aclDestroyIntArray(array: object) -> Status:
    """Succeed, as aclDestroyTensor does."""
    return Status.ACLNN_SUCCESS

"""The calls that make, query and destroy tensors, tensor lists and integer arrays."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint64, c_void_p
from functools import partial
from typing import Any

from quantemu import aclnn
from quantemu.capi.exports import Handles, exported, items, out
from quantemu.capi.memory import DeviceTensor
from quantemu.tensor import Tensor, as_tensor, required
from quantemu.tensor.arguments import MalformedTensor

HEADER = "aclnn/acl_meta.h"
meta = partial(exported, HEADER, "aclnnStatus")

TENSORS: Handles[DeviceTensor] = Handles("aclTensor")
TENSOR_LISTS: Handles[list[int]] = Handles("aclTensorList")
INT_ARRAYS: Handles[tuple[int, ...]] = Handles("aclIntArray")
ALLOCATORS: dict[str, int] = {}  # the addresses of the library's functions that call "new[]" and "malloc"

_LAYOUT = (
    "const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType, const int64_t* stride, int64_t offset, "
    "aclFormat format, const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData"
)


def _described(
    view: int, rank: int, dtype: int, stride: int, offset: int, format: int, storage: int, storage_rank: int
) -> Tensor | MalformedTensor:
    shape = items(c_int64, view, rank, "viewDims")[:]
    strides = items(c_int64, stride, rank, "stride")[:] if stride else None
    storage_shape = items(c_int64, storage, storage_rank, "storageDims")[:] or None
    return required(aclnn.aclCreateTensor(shape, dtype, strides, offset, format, storage_shape), "viewDims")


def live_tensor(handle: int, name: str) -> Tensor:
    return required(as_tensor(TENSORS.find(handle, name).tensor, name), name)


@exported(HEADER, "aclTensor*", _LAYOUT)
def aclCreateTensor(*arguments: int) -> int:
    return TENSORS.add(DeviceTensor(_described(*arguments[:-1]), arguments[-1]))


@meta(f"aclTensor* tensor, {_LAYOUT}")
def aclInitTensor(handle: int, *arguments: int) -> None:
    old = TENSORS.find(handle, "tensor")
    new = required(as_tensor(_described(*arguments[:-1]), "tensor"), "tensor")
    if isinstance(old.tensor, Tensor):
        old.tensor.desc = new.desc  # an executor may hold this very object
    else:
        old.tensor = new
    old.point_at(arguments[-1] or old.address)


@exported(HEADER, "aclTensorList*", "const aclTensor* const* value, uint64_t size")
def aclCreateTensorList(value: int, size: int) -> int:
    return TENSOR_LISTS.add(items(ctypes.c_size_t, value, size, "value")[:])


@exported(HEADER, "aclIntArray*", "const int64_t* value, uint64_t size")
def aclCreateIntArray(value: int, size: int) -> int:
    return INT_ARRAYS.add(tuple(items(c_int64, value, size, "value")) if value else ())  # CANN takes a null as empty


@meta("const aclTensor* tensor")
def aclDestroyTensor(tensor: int) -> None:
    TENSORS.destroy(tensor, "tensor")


@meta("const aclTensorList* array")
def aclDestroyTensorList(array: int) -> None:
    for member in TENSOR_LISTS.get(array, ()):  # a list owns its tensors
        TENSORS.pop(member, None)
    TENSOR_LISTS.destroy(array, "array")


@meta("const aclIntArray* array")
def aclDestroyIntArray(array: int) -> None:
    INT_ARRAYS.destroy(array, "array")


def give_array(values: Sequence[int], allocator: str, pointer: Any, length: Any) -> None:
    """Store 64-bit values in memory that the caller owns, and releases as befits `allocator`."""
    allocate = ctypes.CFUNCTYPE(c_void_p, ctypes.c_size_t)(ALLOCATORS[allocator])
    if not (address := allocate(len(values))):
        raise MemoryError
    items(c_uint64, address, len(values), "the result")[:] = values
    pointer.value, length.value = address, len(values)


def _get_ints(field: str, handle: int, values: int, length: int) -> None:
    ints = getattr(live_tensor(handle, "tensor"), field)
    give_array(ints, "new[]", out(c_void_p, values, "values"), out(c_uint64, length, "length"))


def _get_number(field: str, ctype: Any, handle: int, value: int) -> None:
    out(ctype, value, "value").value = getattr(live_tensor(handle, "tensor"), field)


for _name, _field in ("ViewShape", "shape"), ("StorageShape", "storage_shape"), ("ViewStrides", "strides"):
    meta("const aclTensor* tensor, int64_t** values, uint64_t* length", f"aclGet{_name}")(partial(_get_ints, _field))
meta("const aclTensor* tensor, int64_t* value", "aclGetViewOffset")(partial(_get_number, "offset", c_int64))
meta("const aclTensor* tensor, aclFormat* value", "aclGetFormat")(partial(_get_number, "format", c_int32))
meta("const aclTensor* tensor, aclDataType* value", "aclGetDataType")(partial(_get_number, "dtype", c_int32))

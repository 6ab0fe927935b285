"""The aclrt calls. Every call ends before it returns, so devices, contexts and streams are only names."""

import ctypes
import os
from ctypes import c_int32, c_uint32, c_void_p
from enum import IntEnum
from functools import cache, partial

import numpy as np

from quantemu.capi import memory
from quantemu.capi.exports import Handles, RuntimeStatus, exported, out
from quantemu.chips import current_target
from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS
from quantemu.jobs import Bytes
from quantemu.tensor.data import LARGEST_SIZE, as_bytes

_runtime = partial(exported, "acl/acl_rt.h", "aclError")


class MemcpyKind(IntEnum):
    """aclrtMemcpyKind."""

    ACL_MEMCPY_HOST_TO_HOST = 0
    ACL_MEMCPY_HOST_TO_DEVICE = 1
    ACL_MEMCPY_DEVICE_TO_HOST = 2
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3
    ACL_MEMCPY_DEFAULT = 4


_streams: Handles[bool] = Handles("aclrtStream")
_contexts: Handles[bool] = Handles("aclrtContext")
_host_blocks: Handles[Bytes] = Handles("block from aclrtMallocHost")  # by their real addresses


@exported("acl/acl.h", "aclError", "const char* configPath", "aclInit")
@exported("acl/acl.h", "aclError", "", "aclFinalize")
@exported("aclnn/aclnn_base.h", "aclnnStatus", "const char* configPath", "aclnnInit")
@exported("aclnn/aclnn_base.h", "aclnnStatus", "", "aclnnFinalize")
@_runtime("", "aclrtSynchronizeDevice")
def _nothing_to_do(*_: object) -> None:
    """Python starts on the first call of any function, and lasts as long as the process."""


@_runtime("int32_t deviceId", "aclrtSetDevice", "aclrtResetDevice", "aclrtResetDeviceForce")
def _check_device(device: int) -> None:
    if device < 0:
        raise AclnnError(f"deviceId must not be negative, got {device}")


@_runtime("uint32_t* count")
def aclrtGetDeviceCount(count: int) -> None:
    out(c_uint32, count, "count").value = 1


@_runtime("aclrtRunMode* runMode")
def aclrtGetRunMode(mode: int) -> None:
    out(c_int32, mode, "runMode").value = 1  # ACL_HOST


@cache
def _lasting(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


@exported("acl/acl_base.h", "const char*")
def aclrtGetSocName() -> int:
    soc, typed = current_target().soc, os.environ.get("QUANTEMU_SOC", "").strip()
    return ctypes.addressof(_lasting(typed if typed.startswith(soc) else soc))


@exported("acl/acl_base.h", "size_t", "aclDataType dataType")
def aclDataTypeSize(dtype: int) -> int:
    return next((element.bits // 8 for known, element in ELEMENTS.items() if known == dtype), 0)


@_runtime("aclrtContext* context, int32_t deviceId")
def aclrtCreateContext(context: int, device: int) -> None:
    _check_device(device)
    out(c_void_p, context, "context").value = _contexts.add(True)


@_runtime("aclrtContext context")
def aclrtSetCurrentContext(context: int) -> None:
    _contexts.find(context, "context")


@_runtime("aclrtContext context")
def aclrtDestroyContext(context: int) -> None:
    _contexts.destroy(context, "context")


@_runtime("aclrtStream* stream")
def aclrtCreateStream(stream: int) -> None:
    out(c_void_p, stream, "stream").value = _streams.add(True)


@_runtime("aclrtStream stream", "aclrtSynchronizeStream")
@_runtime("aclrtStream stream, int32_t timeout", "aclrtSynchronizeStreamWithTimeout")
def check_stream(stream: int, timeout: int = 0) -> None:
    if stream:  # a null is the default stream
        _streams.find(stream, "stream")


@_runtime("aclrtStream stream")
def aclrtDestroyStream(stream: int) -> None:
    _streams.destroy(stream, "stream")


@_runtime("void** devPtr, size_t size, aclrtMemMallocPolicy policy")
def aclrtMalloc(pointer: int, size: int, policy: int, padded: bool = True) -> None:
    variable = out(c_void_p, pointer, "devPtr")
    variable.value = memory.allocate(size, padded)


_runtime("void** devPtr, size_t size, aclrtMemMallocPolicy policy", "aclrtMallocAlign32")(
    partial(aclrtMalloc, padded=False)
)


@_runtime("void* devPtr")
def aclrtFree(pointer: int) -> int | None:
    if not pointer:  # CANN refuses it, but programs do it all the time, so it isn't worth a message
        return RuntimeStatus.ACL_ERROR_INVALID_PARAM
    memory.free(pointer, "devPtr")
    return None


@_runtime("void** hostPtr, size_t size")
def aclrtMallocHost(pointer: int, size: int) -> None:
    variable, block = out(c_void_p, pointer, "hostPtr"), memory.aligned_zeros(size)
    variable.value = block.ctypes.data
    _host_blocks[variable.value] = block


@_runtime("void* hostPtr")
def aclrtFreeHost(pointer: int) -> None:
    _host_blocks.destroy(pointer, "hostPtr")


def _span(address: int, count: int, name: str, on_device: bool | None) -> Bytes:
    """Return `count` bytes. `on_device` is where the caller says that they are, if it does."""
    if not address or (memory.is_device(address) if on_device is None else on_device):
        data = memory.device_bytes(address, name)
    else:
        if count >= LARGEST_SIZE:
            raise AclnnError(f"count must be a size that host memory can have, got {count}")
        blocks = [block[address - at :] for at, block in _host_blocks.copy().items() if 0 <= address - at < len(block)]
        data = blocks[0] if blocks else as_bytes(out(ctypes.c_char * count, address, name), name)
    if count > len(data):
        raise AclnnError(f"count is {count} bytes, but the allocation has {len(data)} from {name} on")
    return data[:count]


_COPY = "void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind"


@_runtime(_COPY, "aclrtMemcpy")
@_runtime(f"{_COPY}, aclrtStream stream", "aclrtMemcpyAsync")
def _copy(dst: int, most: int, src: int, count: int, kind: int, stream: int = 0) -> None:
    check_stream(stream)
    if not 0 <= kind < len(MemcpyKind):
        raise AclnnError(f"kind must be one of the ACL_MEMCPY_* constants, got {kind}")
    if count > most:
        raise AclnnError(f"count must be at most destMax = {most}, got {count}")
    if count:
        to_device, from_device = (None, None) if kind == MemcpyKind.ACL_MEMCPY_DEFAULT else (kind & 1 > 0, kind & 2 > 0)
        np.copyto(_span(dst, count, "dst", to_device), _span(src, count, "src", from_device))


_FILL = "void* devPtr, size_t maxCount, int32_t value, size_t count"


@_runtime(_FILL, "aclrtMemset")
@_runtime(f"{_FILL}, aclrtStream stream", "aclrtMemsetAsync")
def _fill(pointer: int, most: int, value: int, count: int, stream: int = 0) -> None:
    check_stream(stream)
    if count > most:
        raise AclnnError(f"count must be at most maxCount = {most}, got {count}")
    if count:
        _span(pointer, count, "devPtr", None).fill(value & 0xFF)

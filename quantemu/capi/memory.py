"""Device memory, and the tensors that point into it.

As on a device, an address means nothing on the host. Ours lie where no host pointer can, and none is given out twice,
so a host pointer or a freed one is always noticed.
"""

import threading
from bisect import bisect_left, bisect_right
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from quantemu.errors import AclnnError, Status
from quantemu.jobs import Bytes
from quantemu.layouts import ceil_div
from quantemu.tensor import Tensor
from quantemu.tensor.arguments import MalformedTensor
from quantemu.tensor.data import LARGEST_SIZE

_FIRST_ADDRESS = 0xD0 << 48
_ALIGNMENT = 512
_PADDING = 32


class DeviceTensor:
    """aclTensor, as C sees it. `tensor` has data only while `address` lies in a live allocation."""

    __slots__ = ("__weakref__", "address", "tensor")

    def __init__(self, tensor: Tensor | MalformedTensor, address: int) -> None:
        self.tensor, self.address = tensor, 0
        self.point_at(address)

    def point_at(self, address: int) -> None:
        if isinstance(self.tensor, Tensor):
            with _lock:
                if self.address and (old := _allocation_of(self.address)):
                    old.tensors.discard(self)
                self.address = address
                if new := _allocation_of(address):
                    new.tensors.add(self)
                    self.tensor.data = new.data[address - new.start :]
                else:
                    self.tensor.data = None

    def check(self, name: str) -> None:
        """Say why a tensor that phase 1 took has no data. A null is left to the plan, which may not need it."""
        if isinstance(self.tensor, Tensor) and self.tensor.data is None:
            if not self.tensor.size:  # aclrtMalloc gives no pointer for 0 bytes
                self.tensor.data = np.empty(0, np.uint8)
            elif self.address:
                device_bytes(self.address, name)


class _Allocation(NamedTuple):
    start: int
    data: Bytes
    tensors: WeakSet[DeviceTensor]


_lock = threading.Lock()
_starts: list[int] = []  # of the live allocations, in order
_allocations: dict[int, _Allocation] = {}
_end = _FIRST_ADDRESS


def _allocation_of(address: int) -> _Allocation | None:
    if index := bisect_right(_starts, address):
        found = _allocations[_starts[index - 1]]
        return found if address <= found.start + len(found.data) else None
    return None


def is_device(address: int) -> bool:
    return _FIRST_ADDRESS <= address < _end


def on_host(address: int, name: str) -> int:
    """Return an address that the host is about to read or write through, unless that is sure to crash."""
    if address >= _FIRST_ADDRESS:
        what = "a pointer from aclrtMalloc" if is_device(address) else "a handle or a wild pointer"
        raise AclnnError(f"{name} must be host memory, got {what}")
    return address


def device_bytes(address: int, name: str) -> Bytes:
    """Return the bytes from `address` to the end of its allocation."""
    with _lock:
        found = _allocation_of(address)
    if found:
        return found.data[address - found.start :]
    if not address:
        raise AclnnError(f"{name} is required, got nullptr", Status.ACLNN_ERR_PARAM_NULLPTR)
    what = "memory that has been freed, or lies past its end" if is_device(address) else "a host pointer"
    raise AclnnError(f"{name} must point into memory from aclrtMalloc, got {what}")


def aligned_zeros(size: int) -> Bytes:
    if not size:
        raise AclnnError("size must be above 0, got 0")
    if size >= LARGEST_SIZE:
        raise MemoryError(f"{size} bytes were asked for")
    block = np.zeros(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]


def allocate(size: int, padded: bool = True) -> int:
    """Return the address of `size` bytes, rounded up to a multiple of 32, and of 32 more if `padded`."""
    global _end
    data = aligned_zeros(size and (ceil_div(size, _PADDING) + padded) * _PADDING)
    with _lock:
        start = _end
        _end += (2 * len(data) // _ALIGNMENT + 8) * _ALIGNMENT  # the gap catches a pointer that ran past the end
        _starts.append(start)
        _allocations[start] = _Allocation(start, data, WeakSet())
    return start


def free(address: int, name: str) -> None:
    with _lock:
        if freed := _allocations.pop(address, None):
            del _starts[bisect_left(_starts, address)]
            for user in freed.tensors:
                if isinstance(user.tensor, Tensor):
                    user.tensor.data = None
            return
    device_bytes(address, name)
    raise AclnnError(f"{name} must be the start of an allocation, got a pointer into one")

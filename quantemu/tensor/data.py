"""A tensor's data, and reading it within bounds."""

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from quantemu.errors import AclnnError, Status
from quantemu.formats import ELEMENTS, DType, Format
from quantemu.layouts import Shape, unpack_nibbles
from quantemu.tensor.descriptor import TensorDesc, dtype_of

_BYTE = np.dtype(np.uint8)
LARGEST_SIZE = 2**60  # NumPy can't describe an array of 8-byte elements from here on


def as_bytes(buffer: Any, name: str) -> NDArray[np.uint8]:
    """Return the memory of a dense buffer as flat bytes, without a copy."""
    if isinstance(buffer, np.ndarray):
        if buffer.dtype.hasobject or not buffer.flags.forc:
            raise AclnnError(
                f"{name} must be one dense block of bytes, got a {buffer.dtype} array of shape {buffer.shape} "
                f"with strides {buffer.strides}"
            )
        return np.ndarray(buffer.nbytes, _BYTE, buffer)
    try:
        return np.frombuffer(buffer, _BYTE)
    except (TypeError, ValueError, BufferError):
        raise AclnnError(f"{name} must be a dense buffer of bytes, got {type(buffer).__name__}") from None


def _of_desc(field: str) -> Any:
    return property(attrgetter(f"desc.{field}"))


class Tensor:
    """aclTensor: a `TensorDesc` and its data, which is flat bytes, an array, or None while only phase 1 is wanted.

    Methods that touch the data take the argument's name, for their errors.
    """

    __slots__ = ("data", "desc")
    dtype: DType = _of_desc("dtype")
    shape: Shape = _of_desc("shape")
    strides: Shape = _of_desc("strides")
    offset: int = _of_desc("offset")
    format: Format = _of_desc("format")
    storage_shape: Shape = _of_desc("storage_shape")
    ndim: int = _of_desc("ndim")
    size: int = _of_desc("size")

    def __init__(self, desc: TensorDesc, data: NDArray[Any] | None = None) -> None:
        self.desc = desc
        self.data = data

    def __repr__(self) -> str:
        return f"<aclTensor {self.desc} {self.format.name}>"

    def point_at(self, buffer: Any, name: str) -> None:
        """Make `buffer`, which holds the device's bytes or is None, the tensor's data."""
        if isinstance(buffer, np.ndarray) and buffer.dtype is not _BYTE:
            if not buffer.dtype.isnative:
                raise AclnnError(f"{name} must be little-endian, got an array of dtype {buffer.dtype.str}")
            if self.desc.bits == 4 == getattr(ELEMENTS.get(dtype_of(buffer.dtype)), "bits", None):
                raise AclnnError(
                    f"{name} must hold two 4-bit values to a byte, got a {buffer.dtype} array, which holds one; "
                    "pack it, or pass the array itself in place of a descriptor"
                )
        self.data = None if buffer is None else as_bytes(buffer, name)

    def checked_data(self, name: str) -> NDArray[Any]:
        """Return the data, once it is known to hold every element."""
        data, desc = self.data, self.desc
        if data is None:
            raise AclnnError(f"{name} has no data: its tensorData is None", Status.ACLNN_ERR_PARAM_NULLPTR)
        if not desc.is_array:
            start, stop = desc.byte_range
            if start < 0 or stop > len(data):
                layout = f"storage shape {desc.storage_shape}" if desc.holds_nz else f"strides {desc.strides}"
                raise AclnnError(
                    f"{name} ({desc}, {layout}, offset {desc.offset}) takes bytes {start} to {stop}, "
                    f"but its buffer has {len(data)}"
                )
            if desc.size >= LARGEST_SIZE:
                raise MemoryError(f"{name} has {desc.size} elements")
        return data

    def bytes(self, name: str) -> NDArray[np.uint8]:
        """Return flat bytes in which element i lies at `offset + sum(i * strides)`, in units of `desc.bits`."""
        data, desc = self.checked_data(name), self.desc
        if not desc.is_array:
            return data
        if desc.needs_copy:
            copy = np.empty(desc.byte_range[1], _BYTE)
            native = np.ndarray(desc.shape, desc.array_type, copy, desc.offset * data.itemsize, desc.byte_strides)
            native[...] = self.array(name)
            return copy
        if data.flags.forc:
            return np.ndarray(data.nbytes, _BYTE, data)
        lowest = data[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in desc.strides)]
        return as_strided(lowest.reshape(1).view(_BYTE), (desc.byte_range[1],), (1,), writeable=False)

    def array(self, name: str) -> NDArray[Any]:
        """Return an ND tensor's elements by logical index, in native byte order. Don't write to the result.

        It is a view, unless the data is byte-swapped or is 4-bit and packed. HiFloat8 and E1M2 come as uint8 codes.
        """
        if self.desc.is_native_view and self.data is not None:
            return self.data
        data, desc = self.checked_data(name), self.desc
        if desc.is_array:
            if desc.needs_copy:
                patterns = np.dtype(f"u{data.itemsize}")
                data = data.view(patterns.newbyteorder(data.dtype.byteorder)).astype(patterns)
            return data.view(desc.array_type)
        if not desc.size:
            return np.empty(desc.shape, desc.array_type)
        if desc.bits == 4:
            return self.nibbles(unpack_nibbles(data[slice(*desc.byte_range)])).view(desc.array_type)
        return np.ndarray(desc.shape, desc.array_type, data, desc.offset * desc.bits // 8, desc.byte_strides)

    def nibbles(self, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return a packed 4-bit tensor's view of `codes`, which are the bytes of `desc.byte_range` unpacked."""
        desc = self.desc
        return np.ndarray(desc.shape, _BYTE, codes, desc.offset - 2 * desc.byte_range[0], desc.live_strides)

    def footprint(self, name: str) -> NDArray[Any]:
        """Return an array over the memory that the tensor takes, to test for overlap."""
        data, desc = self.checked_data(name), self.desc
        if desc.is_array:
            return data
        return data[slice(*desc.byte_range)] if desc.holds_nz or desc.bits == 4 or not desc.size else self.array(name)

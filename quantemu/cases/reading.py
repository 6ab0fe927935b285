"""Filling a described tensor from a file."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.cases import raw
from quantemu.cases.elements import as_codes, stored_name
from quantemu.cases.entries import Entry
from quantemu.cases.tensors import CaseTensor, last_matrix_axis, pack
from quantemu.formats import E8M0, FP32, INT4, INT8, INT32, UINT8, DType
from quantemu.io.arrays import Stored, require_file
from quantemu.io.dtypes import code_type, is_integer
from quantemu.io.errors import InputError
from quantemu.layouts import Shape

_PACKING = (INT8, UINT8, INT32, FP32)  # the dtypes that 4-bit values travel in


def unpacked_shape(tensor: CaseTensor) -> Shape:
    """Return the shape of the 4-bit values that a tensor of 32-bit carriers holds."""
    shape = list(tensor.shape)
    shape[-2 if tensor.is_transposed else -1] *= 8
    return tuple(shape)


def _with_nibbles(tensor: CaseTensor, nibbles: NDArray[Any]) -> CaseTensor:
    inner_last = nibbles.swapaxes(-1, -2) if tensor.is_transposed else nibbles
    words = layouts.pack_nibbles(inner_last).view(np.uint32)
    return tensor.with_array(words.swapaxes(-1, -2) if tensor.is_transposed else words)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _readings(stored: Stored, element: DType | None, packed: bool | None) -> Iterator[Stored]:
    """Yield the logical arrays that a file may stand for. `element` is E8M0 or a 4-bit dtype, if the tensor's is."""
    if not packed:
        yield stored
    if element is None or not stored.codes.ndim:
        return
    if element is E8M0:
        yield Stored(layouts.pair_mx_scales(as_codes(stored, E8M0), -1), E8M0)
    elif packed is not False and stored.dtype in _PACKING:
        yield Stored(layouts.unpack_nibbles(np.ascontiguousarray(stored.codes).view(np.uint8)), element)
        if (element, stored.dtype) == (INT4, INT8) and stored.codes.ndim > 1:  # msmodelslim's W4A8 pairs up rows
            yield Stored(layouts.unpack_nibbles(stored.codes.swapaxes(-1, -2).copy()).swapaxes(-1, -2), element)


def _as_logical(
    stored: Stored, tensor: CaseTensor, swap: bool, packed: bool | None, carried: DType | None
) -> CaseTensor | None:
    def oriented(array: Stored, shape: Shape) -> Stored | None:
        last = last_matrix_axis(tensor.dtype, len(shape))
        if swap and len(shape) < 2:
            return None
        in_file = layouts.swapped(shape, last) if swap else shape
        if _squeezed(array.codes.shape) != _squeezed(in_file):
            return None
        codes = array.codes.reshape(in_file)
        return Stored(codes.swapaxes(last - 1, last) if swap else codes, array.dtype)

    if carried is None:
        element = tensor.dtype if tensor.bits == 4 or (tensor.dtype is E8M0 and stored.codes.itemsize == 1) else None
        for reading in _readings(stored, element, packed):
            if fitted := oriented(reading, tensor.shape):
                return tensor.with_array(as_codes(fitted, tensor.dtype))
        return None
    if stored.codes.itemsize == 4 and packed is not False and (fitted := oriented(stored, tensor.shape)):
        return tensor.with_array(as_codes(fitted, tensor.dtype) if is_integer(carried) else fitted.codes)
    for reading in _readings(stored, carried, packed):
        if fitted := oriented(reading, unpacked_shape(tensor)):
            return _with_nibbles(tensor, as_codes(fitted, carried))
    return None


def fits_both_ways(stored: Stored, tensor: CaseTensor, packed: bool | None, carried: DType | None) -> bool:
    """Whether an array fills a tensor with its matrix axes in either order, and the order matters."""
    straight, swapped = (_as_logical(stored, tensor, swap, packed, carried) for swap in (False, True))
    return bool(straight and swapped and not np.array_equal(straight.codes(), swapped.codes()))


def _as_device(stored: Stored, tensor: CaseTensor, layout: str | None) -> CaseTensor | None:
    """Take an array as the buffer itself, if it is flat or has the buffer's shape."""
    codes, buffer = stored.codes, tensor.buffer_shape
    any_shape = layout == "device" or codes.ndim == 1
    # TTK's storage has the view's shape unless the row gives another.
    shapes = [buffer, tensor.shape] if layout == "storage" and not tensor.storage_shape else [buffer]
    if codes.size == prod(buffer) and (any_shape or _squeezed(codes.shape) in map(_squeezed, shapes)):
        return replace(tensor, data=pack(as_codes(stored, tensor.dtype), tensor.dtype))
    as_bytes = stored.dtype in _PACKING if tensor.bits == 4 else stored.dtype is UINT8
    if (
        as_bytes
        and codes.nbytes == tensor.nbytes
        and (any_shape or codes.shape[:-1] in [shape[:-1] for shape in shapes])
    ):
        return replace(tensor, data=pack(codes, UINT8))
    return None


def fit(
    stored: Stored, tensor: CaseTensor, entry: Entry, carried: DType | None = None, either_way: bool = False
) -> CaseTensor:
    """Fill a tensor from an array: by logical index if the shapes agree, or else as its buffer.

    `carried` is the 4-bit dtype inside a 32-bit carrier. With `either_way` the matrix axes may be in either order.
    """
    is_memory = entry.layout in ("device", "storage")
    if not is_memory:
        for swap in (False, True) if either_way and entry.swap_axes is None else (bool(entry.swap_axes),):
            if filled := _as_logical(stored, tensor, swap, entry.packed, carried):
                return filled
    # The buffer of a transposed view has the shape of a mistake, so only `layout` makes it count.
    may_be_buffer = is_memory or stored.codes.ndim == 1 or tensor.is_nz or not tensor.is_transposed
    if entry.layout != "logical" and not entry.swap_axes and may_be_buffer:
        filled = _as_device(stored, tensor, entry.layout)
        if filled:
            return filled
    needed = f"{tensor}" + (f", stored as {list(tensor.buffer_shape)}," if tensor.is_nz else "")
    message = f"the file holds {stored_name(stored)}, but {needed} is needed"
    if stored.codes.ndim > 1 and _as_logical(stored, tensor, not entry.swap_axes, entry.packed, carried):
        remedy = "" if is_memory else f": say swap_axes={str(not entry.swap_axes).lower()}"
        message += f". Likely cause: its axes are in the other order{remedy}"
    raise InputError(message)


def read_raw(entry: Entry, tensor: CaseTensor, carried: DType | None = None) -> CaseTensor:
    """Fill a tensor from a file with no header, which holds the device's bytes unless the entry says otherwise."""
    assert entry.file is not None
    require_file(entry.file)
    raw.check_suffix(entry.file.suffix)
    if entry.key is not None:
        raise InputError(f"a raw file holds one tensor, so it has no key {entry.key!r}")
    nibble = tensor.dtype if tensor.bits == 4 else carried
    unpacked = entry.packed is False and nibble is not None
    in_file = tensor
    if entry.layout == "logical" or entry.swap_axes:
        if entry.layout == "device" or (entry.swap_axes and len(tensor.shape) < 2):
            raise InputError("swap_axes needs a matrix in logical order")
        last = last_matrix_axis(tensor.dtype, len(tensor.shape))
        shape = unpacked_shape(tensor) if carried else tensor.shape
        in_file = CaseTensor(nibble or tensor.dtype, layouts.swapped(shape, last) if entry.swap_axes else shape)
    data = raw.read_bytes(entry.file, in_file, packed=not unpacked, carrier=in_file.bits == 32 and nibble is not None)
    if unpacked:
        assert nibble is not None
        # An int4 may be sign-extended to a byte, or not.
        signed = is_integer(nibble) and data.max(initial=0) > 15
        data = pack(as_codes(Stored(data, INT8 if signed else UINT8), nibble), nibble)
    filled = replace(in_file, data=data)
    if in_file is tensor:
        return filled
    logical = Stored(filled.array().view(code_type(filled.dtype)), filled.dtype)
    return fit(logical, tensor, Entry(layout="logical", swap_axes=entry.swap_axes), carried)

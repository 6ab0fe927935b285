"""Filling a described tensor from a file."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.cases.elements import as_codes, stored_name
from quantemu.cases.labels import check_record
from quantemu.cases.specs import STORAGE, InputSpec
from quantemu.cases.tensors import PACKING, CaseTensor, last_matrix_axis, pack, squeezed
from quantemu.formats import E8M0, INT4, INT8, UINT8, DType
from quantemu.io.arrays import NPY_MAGIC, Stored, require_file
from quantemu.io.dtypes import code_type, dtype_name, is_integer
from quantemu.io.errors import InputError
from quantemu.jobs import Bytes
from quantemu.layouts import Shape, ceil_div, nz_shape

_BLOCK_BYTES = 32  # the chip moves data in blocks of this size
_OTHER_FORMS = (".npz", ".pkl", ".pickle", ".csv", ".txt", ".json", ".toml")


def unpacked_shape(tensor: CaseTensor) -> Shape:
    """Return the shape of the 4-bit values that a tensor of 32-bit carriers holds."""
    shape = list(tensor.shape)
    shape[-2 if tensor.is_transposed else -1] *= layouts.CARRIED
    return tuple(shape)


def _with_nibbles(tensor: CaseTensor, nibbles: NDArray[Any]) -> CaseTensor:
    inner_last = nibbles.swapaxes(-1, -2) if tensor.is_transposed else nibbles
    words = layouts.pack_nibbles(inner_last).view(np.uint32)
    return tensor.with_array(words.swapaxes(-1, -2) if tensor.is_transposed else words)


def _readings(stored: Stored, element: DType | None, packed: bool | None) -> Iterator[Stored]:
    """Yield the logical arrays that a file may stand for. `element` is E8M0 or a 4-bit dtype, if the tensor's is."""
    if not packed:
        yield stored
    if element is None or not stored.codes.ndim:
        return
    if element is E8M0:
        yield Stored(layouts.pair_mx_scales(as_codes(stored, E8M0), -1), E8M0)
    elif packed is not False and stored.dtype in PACKING:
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
        if squeezed(array.codes.shape) != squeezed(in_file):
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
    shapes = [buffer, tensor.shape] if layout == STORAGE and not tensor.storage_shape else [buffer]
    one_each = codes.size == prod(buffer) and not (stored.pairs_of and tensor.bits == 4)
    if one_each and (any_shape or squeezed(codes.shape) in map(squeezed, shapes)):
        return replace(tensor, data=pack(as_codes(stored, tensor.dtype), tensor.dtype))
    as_bytes = stored.dtype in PACKING if tensor.bits == 4 else stored.dtype is UINT8
    if (
        as_bytes
        and codes.nbytes == tensor.nbytes
        and (any_shape or codes.shape[:-1] in [shape[:-1] for shape in shapes])
    ):
        return replace(tensor, data=pack(codes, UINT8))
    return None


def fit(
    stored: Stored, tensor: CaseTensor, spec: InputSpec, carried: DType | None = None, either_way: bool = False
) -> CaseTensor:
    """Fill a tensor from an array: by logical index if the shapes agree, or else as its buffer.

    `carried` is the 4-bit dtype inside a 32-bit carrier. With `either_way` the matrix axes may be in either order.
    """
    is_memory = spec.layout in ("device", STORAGE)
    if stored.pairs_of and not is_memory and tensor.dtype is not UINT8:
        if stored.pairs_of is not (carried or tensor.dtype):
            raise InputError(f"the file holds packed {dtype_name(stored.pairs_of)}, but {tensor} is needed")
        spec = spec.but(packed=True)
    if stored.dtype is None and spec.file and spec.layout != "device":
        check_record(spec.file, tensor, tensor.bits == 4 or carried is not None)
    if not is_memory:
        for swap in (False, True) if either_way and spec.swap_axes is None else (bool(spec.swap_axes),):
            if filled := _as_logical(stored, tensor, swap, spec.packed, carried):
                return filled
    # The buffer of a transposed view has the shape of a mistake, so only `layout` makes it count.
    may_be_buffer = is_memory or stored.codes.ndim == 1 or tensor.is_nz or not tensor.is_transposed
    if spec.layout != "logical" and not spec.swap_axes and may_be_buffer:
        filled = _as_device(stored, tensor, spec.layout)
        if filled:
            return filled
    needed = f"{tensor}" + (f", stored as {list(tensor.buffer_shape)}," if tensor.is_nz else "")
    message = f"the file holds {stored_name(stored)}, but {needed} is needed"
    if stored.codes.ndim > 1 and _as_logical(stored, tensor, not spec.swap_axes, spec.packed, carried):
        remedy = "" if is_memory else f": say swap_axes={str(not spec.swap_axes).lower()}"
        message += f". Likely cause: its axes are in the other order{remedy}"
    raise InputError(message)


def check_raw_suffix(suffix: str) -> None:
    """Any name may hold raw bytes, except one that promises another format."""
    if suffix.lower() in _OTHER_FORMS:
        raise InputError(f"a tensor file must be raw bytes (.bin), .npy, .safetensors or .pt, got {suffix}")


def _causes(size: int, tensor: CaseTensor, packed: bool, carrier: bool) -> Iterator[str]:
    """Yield the mistakes that would give a file this size, the likeliest first."""
    count, stored = prod(tensor.buffer_shape), tensor.stored_shape
    if size == 0:
        yield "the file is empty"
        return
    if (tensor.bits == 4 and size == count) or (carrier and size == 8 * count):
        yield "its 4-bit values are unpacked, one to a byte: pack them two to a byte, or say packed=false"
    if not packed and size == tensor.nbytes:
        yield "its 4-bit values are packed two to a byte: drop packed=false"
    if tensor.c0 and size in (ceil_div(prod(stored) * tensor.bits, 8), prod(stored) * ceil_div(tensor.bits, 8)):
        yield 'it lacks the NZ padding, so it is probably in ND order: say layout="logical" to have it converted'
    if not tensor.c0 and len(stored) >= 2:
        padded = nz_shape(stored, layouts.nz_block_width(tensor.dtype))
        if size == prod(padded) * tensor.bits // 8:
            yield f'that is the size with NZ padding, {list(padded)}: if it is in NZ order, say format="NZ"'
    if tensor.bits == 8 and size == ceil_div(count, 2):
        yield "it holds packed 4-bit values, two to a byte: correct the dtype"
    if carrier and 8 * size == tensor.nbytes:
        yield f"the shape counts 4-bit values, but that of a packed {dtype_name(tensor.dtype)} counts eights of them"
    if tensor.dtype is E8M0 and len(stored) > 2 and any(size == count - count // (2 * n) for n in stored[-3:-1] if n):
        yield "it lacks the byte that pads an odd number of MX scales to whole pairs"
    if count and size % count == 0 and size // count in (1, 2, 4, 8):
        yield f"it has {size // count} bytes to an element: the dtype is wrong, or one axis is"
    if size == ceil_div(tensor.nbytes, _BLOCK_BYTES) * _BLOCK_BYTES:
        yield f"it is padded to a multiple of {_BLOCK_BYTES} bytes: give the padded length as storage_shape"
    for axis, length in enumerate(tensor.shape):
        step = tensor.nbytes // length if length and not tensor.c0 else 0
        if step and size % step == 0 and len(tensor.shape) > 1:
            yield f"the shape is wrong: {[*tensor.shape[:axis], size // step, *tensor.shape[axis + 1 :]]} would fit"
    yield "the shape or dtype is wrong" + (", or the file is cut short" if size < tensor.nbytes else "")


def _true_form(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(len(NPY_MAGIC))
    return ".npy" if start == NPY_MAGIC else ".pt" if start[:2] == b"PK" and zipfile.is_zipfile(path) else None


def _read_bytes(path: Path, tensor: CaseTensor, *, packed: bool = True, carrier: bool = False) -> Bytes:
    """Return a file that is the size of the tensor's buffer. Unless `packed`, 4-bit values take a byte each."""
    size, needed = path.stat().st_size, tensor.nbytes
    if not packed:
        needed = prod(tensor.buffer_shape) * tensor.bits // 4
    # A slice says nothing of where its buffer ends.
    dense = replace(tensor, offset=0).buffer_shape == tensor.stored_shape or tensor.c0
    is_slice = tensor.storage_shape is None and (tensor.offset or not dense)
    form = _true_form(path)
    if not form and (size == needed or (is_slice and size > needed)):
        return np.fromfile(path, np.uint8)
    if form and size == needed:
        raise InputError(f"it is a {form} file: name it so")
    cause = f"it is a {form} file: name it so" if form else next(_causes(size, tensor, packed, carrier))
    raise InputError(f"the file has {size} bytes, but {tensor} needs {needed}. Likely cause: {cause}")


def read_raw(spec: InputSpec, tensor: CaseTensor, carried: DType | None = None) -> CaseTensor:
    """Fill a tensor from a file with no header, which holds the device's bytes unless the spec says otherwise."""
    assert spec.file is not None
    require_file(spec.file)
    check_raw_suffix(spec.file.suffix)
    if spec.key is not None:
        raise InputError(f"a raw file holds one tensor, so it has no key {spec.key!r}")
    nibble = tensor.dtype if tensor.bits == 4 else carried
    unpacked = spec.packed is False and nibble is not None
    in_file = tensor
    if spec.layout == "logical" or spec.swap_axes:
        if spec.layout == "device" or (spec.swap_axes and len(tensor.shape) < 2):
            raise InputError("swap_axes needs a matrix in logical order")
        last = last_matrix_axis(tensor.dtype, len(tensor.shape))
        shape = unpacked_shape(tensor) if carried else tensor.shape
        in_file = CaseTensor(nibble or tensor.dtype, layouts.swapped(shape, last) if spec.swap_axes else shape)
    data = _read_bytes(spec.file, in_file, packed=not unpacked, carrier=in_file.bits == 32 and nibble is not None)
    if spec.layout != "device":
        check_record(spec.file, in_file, nibble is not None)
    if unpacked:
        assert nibble is not None
        # An int4 may be sign-extended to a byte, or not.
        signed = is_integer(nibble) and data.max(initial=0) > 15
        data = pack(as_codes(Stored(data, INT8 if signed else UINT8), nibble), nibble)
    filled = replace(in_file, data=data)
    if in_file is tensor:
        return filled
    logical = Stored(filled.array().view(code_type(filled.dtype)), filled.dtype)
    return fit(logical, tensor, InputSpec(layout="logical", swap_axes=spec.swap_axes), carried)

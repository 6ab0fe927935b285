"""Raw .bin files, which have no header: their size is all that can be checked."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from quantemu.cases.tensors import CaseTensor
from quantemu.formats import E8M0
from quantemu.io.arrays import NPY_MAGIC
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError
from quantemu.jobs import Bytes
from quantemu.layouts import ceil_div, nz_shape

_FRACTAL_BITS = 256  # of one row of an NZ block
_BLOCK_BYTES = 32  # the chip moves data in blocks of this size
_OTHER_FORMS = (".npz", ".pkl", ".pickle", ".csv", ".txt", ".json", ".toml")


def check_suffix(suffix: str) -> None:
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
        padded = nz_shape(stored, _FRACTAL_BITS // tensor.bits)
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


def read_bytes(path: Path, tensor: CaseTensor, *, packed: bool = True, carrier: bool = False) -> Bytes:
    """Return a file that is the size of the tensor's buffer. Unless `packed`, 4-bit values take a byte each."""
    size, needed = path.stat().st_size, tensor.nbytes
    if not packed:
        needed = prod(tensor.buffer_shape) * tensor.bits // 4
    # A slice says nothing of where its buffer ends.
    dense = replace(tensor, offset=0).buffer_shape == tensor.stored_shape or tensor.c0
    is_slice = tensor.storage_shape is None and (tensor.offset or not dense)
    if size == needed or (is_slice and size > needed and not _true_form(path)):
        return np.fromfile(path, np.uint8)
    form = _true_form(path)
    cause = f"it is a {form} file: name it so" if form else next(_causes(size, tensor, packed, carrier))
    raise InputError(f"the file has {size} bytes, but {tensor} needs {needed}. Likely cause: {cause}")

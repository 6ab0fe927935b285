"""Awkward places for a kernel's inputs and outputs: every operand layout, unreadable neighbours and guard bytes."""

import ctypes
import mmap

import numpy as np

from quantemu.formats import ELEMENTS
from quantemu.jobs import Operand

GUARD = 0xA5
PLAIN_LAYOUTS = ("dense", "padded", "carrier", "strided", "reversed", "repeated")
LAYOUTS = (*PLAIN_LAYOUTS, "nz32", "nz64")

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def ceil_div(count, size):
    return -(-count // size)


def choose(rng, options):
    return options[rng.integers(len(options))]


def fenced(rng, array):
    """Return a read-only copy that may touch an unreadable page, so that a stray load crashes the test."""
    side = choose(rng, ["heap", "start", "end", "end"])
    if side == "heap":  # where a sanitizer watches both ends
        copy = np.array(array, order="C")
    else:
        room = ceil_div(array.nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for fence in (0, mmap.PAGESIZE + room):
            assert _mprotect(pages.ctypes.data + fence, mmap.PAGESIZE, 0) == 0
        begin = mmap.PAGESIZE + (room - array.nbytes if side == "end" else 0)
        copy = pages[begin : begin + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
    copy.flags.writeable = False
    return copy


def scattered(rng, array, how=None):
    """Return the same values with other strides or alignment."""
    how = how or choose(rng, ["dense", "dense", "transposed", "reversed", "spaced", "unaligned"])
    if how == "transposed":
        return fenced(rng, array.T).T
    if how == "reversed":
        return np.flip(fenced(rng, np.flip(array)))
    if how == "spaced":
        return fenced(rng, np.repeat(array, 2, axis=-1))[..., ::2]
    if how == "unaligned":
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    return fenced(rng, array)


def lay_out(rng, codes, dtype, layout="dense", k_is_inner=True, bits=None):
    """Store codes (problems, lines, k) as an operand. Whatever holds no code is filled with noise."""
    width = ELEMENTS[dtype].bits
    bits = bits or width
    codes = codes if k_is_inner else codes.swapaxes(1, 2)
    problems, outer, inner = codes.shape
    block = {"nz32": 32, "nz64": 64}.get(layout, 0)
    outer_stride, inner_stride = {
        "dense": (inner, 1),
        "padded": (inner + 3, 1),
        "carrier": (ceil_div(inner, 8) * 8, 1),
        "strided": (3 * inner + 1, 3),
        "reversed": (-inner, -1),
        "repeated": (0, 1),
    }.get(layout, (block, 1))
    block_stride = ceil_div(outer, 16) * 16 * block
    across = np.arange(inner)
    across = across // block * block_stride + across % block if block else across * inner_stride
    position = np.arange(outer)[:, None] * outer_stride + across
    size = ceil_div(inner, block) * block_stride if block else np.ptp(position) + 1
    starts = rng.permutation(problems) * size - position.min() + (layout in ("padded", "strided"))
    cells = rng.integers(0, 2**bits, problems * size + (layout in ("padded", "strided")), dtype=np.uint8)
    position = starts[:, None, None] + position
    cells[position] = cells[position] & (256 - 2**width) | codes
    if bits == 4:
        cells = np.pad(cells, (0, len(cells) % 2))
        cells = cells[0::2] | cells[1::2] << 4
    starts = starts.astype(np.int64)
    return Operand(fenced(rng, cells), dtype, bits, starts, k_is_inner, outer_stride, inner_stride, block, block_stride)


def guarded(shape, dtype, gap=0, offset=64):
    """Return an output array inside a buffer of guard bytes, which is its `base`. Rows lie `gap` bytes apart."""
    strides = [np.dtype(dtype).itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length + gap)
    buffer = np.full(offset + strides[0] * shape[0] + 256, GUARD, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset, strides)


def guarded_codes(rng, shape, bits):
    """Return a guarded output for codes of the given width, at a random alignment and row distance."""
    *leading, n = shape
    gap, offset = choose(rng, [(0, 64), (0, 65), (3, 67), (64, 64)])
    return guarded((*leading, n // 2 if bits == 4 else n), f"uint{max(bits, 8)}", gap, offset)

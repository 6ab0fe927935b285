"""How elements are arranged in memory: strides, FRACTAL_NZ, 4-bit packing and MX scale pairs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.formats import E2M1, ELEMENTS, FP32, INT4, INT32, DType, Format

Shape = tuple[int, ...]

CARRIED = 8  # 4-bit codes in an INT32 or FLOAT32 carrier
CARRIES = {INT32: INT4, FP32: E2M1}  # and their dtype, by the carrier's
NZ_ROWS = 16  # rows of one fractal
NZ_BLOCK_BYTES = 32  # of one of those rows
NZ_FORMATS = frozenset(label for label in Format if label.name.startswith("ACL_FORMAT_FRACTAL_NZ"))
BLOCKED_FORMATS = NZ_FORMATS | {
    Format.ACL_FORMAT_NC1HWC0,
    Format.ACL_FORMAT_NC1HWC0_C04,
    Format.ACL_FORMAT_NDC1HWC0,
    Format.ACL_FORMAT_FRACTAL_Z,
    Format.ACL_FORMAT_FRACTAL_Z_3D,
}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """Return the row-major strides of `shape`, in elements."""
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def swapped(axes: Sequence[int], last: int = -1) -> Shape:
    """Return a shape or strides with axis `last` and the one before it exchanged."""
    result = list(axes)
    result[last - 1], result[last] = result[last], result[last - 1]
    return tuple(result)


def is_transposed_view(shape: Sequence[int], strides: Sequence[int], last: int = -1) -> bool:
    """Apply the chip's test for a dense tensor whose axis `last` has changed places with the one before it."""
    if len(shape) < 1 - last or shape[last - 1] == shape[last] == 1:
        return False
    return swapped(strides, last) == contiguous_strides(swapped(shape, last))


def nz_block_width(dtype: DType, activations: DType | None = None) -> int:
    """Return C0, the elements in a row of one fractal: 32 bytes' worth, or half for FP4 beside 8-bit activations."""
    halved = dtype in (E2M1, FP32) and activations in ELEMENTS and ELEMENTS[activations].bits == 8
    return NZ_BLOCK_BYTES * (4 if halved else 8) // ELEMENTS[dtype].bits


def nz_shape(shape: Sequence[int], c0: int) -> Shape:
    """Return the FRACTAL_NZ storage shape of (..., rows, columns) matrices."""
    *batch, rows, columns = shape
    return (*batch, ceil_div(columns, c0), ceil_div(rows, NZ_ROWS), NZ_ROWS, c0)


def _as_matrices(array: NDArray[Any]) -> NDArray[Any]:
    *batch, rows, columns = (1, *array.shape)
    return array.reshape(prod(batch), rows, columns)


def nd_to_nz(matrices: NDArray[Any], c0: int, pack: bool = False) -> NDArray[Any]:
    """Rearrange (..., rows, columns) into a new FRACTAL_NZ array, padded with zero bits.

    With `pack`, one-byte elements become 4-bit codes, as in `pack_nibbles`, which halves the last axis.
    """
    if pack and (matrices.shape[-1] | c0) % 2:
        return pack_nibbles(nd_to_nz(matrices, c0))
    source, (*batch, strip_count, fractals, _, _) = _as_matrices(matrices), nz_shape(matrices.shape, c0)
    problems, rows, columns = source.shape
    strips = np.empty((problems, strip_count, fractals * NZ_ROWS, c0 >> pack), np.uint8 if pack else source.dtype)
    patterns = strips.view(f"u{strips.itemsize}")
    patterns[:, :, rows:] = 0
    patterns[:, columns // c0 :] = 0
    _kernels.copy_elements(source, strips, out_packed=pack)
    return strips.reshape(*batch, strip_count, fractals, NZ_ROWS, c0 >> pack)


def nz_to_nd(storage: NDArray[Any], rows: int, columns: int, unpack: bool = False) -> NDArray[Any]:
    """Undo `nd_to_nz`: return new (..., rows, columns) matrices, without the padding."""
    if unpack and columns % 2:
        return nz_to_nd(unpack_nibbles(storage).view(storage.dtype), rows, columns)
    *batch, strip_count, fractals, _, width = storage.shape
    matrices = np.empty((*batch, rows, columns), storage.dtype)
    strips = storage.reshape(prod(batch), strip_count, fractals * NZ_ROWS, width)
    _kernels.copy_elements(strips, _as_matrices(matrices), x_packed=unpack)
    return matrices


def copy_into(array: NDArray[Any], out: NDArray[Any], pack: bool = False, unpack: bool = False) -> NDArray[Any]:
    """Copy an array's bits to a C-contiguous one of its shape, and return that. The options halve or double a row."""
    if array.size << unpack != out.size << pack or not out.flags.c_contiguous:
        raise ValueError(f"cannot copy shape {array.shape} into shape {out.shape} with strides {out.strides}")
    if array.flags.c_contiguous:  # short rows would be slow
        _kernels.copy_elements(array.reshape(1, 1, -1), out.reshape(1, 1, -1), unpack, pack)
    else:
        _kernels.copy_elements(_as_matrices(array), _as_matrices(out), unpack, pack)
    return out


def pack_nibbles(codes: NDArray[Any]) -> NDArray[np.uint8]:
    """Pack the low four bits of one-byte elements two to a byte, low nibble first. The last axis must be even."""
    *leading, length = codes.shape
    if length % 2:
        raise ValueError(f"4-bit codes are packed in pairs, so the last axis must be even, got shape {codes.shape}")
    return copy_into(codes, np.empty((*leading, length // 2), np.uint8), pack=True)


def unpack_nibbles(packed: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the codes, 0 to 15, in the bytes of an array, as `pack_nibbles` put them there."""
    if packed.itemsize > 1 and not packed.flags.c_contiguous:
        packed = copy_into(packed, np.empty(packed.shape, packed.dtype))
    *leading, length = (data := packed.view(np.uint8)).shape
    return copy_into(data, np.empty((*leading, 2 * length), np.uint8), unpack=True)


def pack_group_size(group_m: int, group_n: int, group_k: int) -> int:
    """Return the groupSize argument for [gM, gN, gK], each of 16 bits."""
    return group_m << 32 | group_n << 16 | group_k


def unpack_group_size(group_size: int) -> tuple[int, int, int]:
    return group_size >> 32 & 0xFFFF, group_size >> 16 & 0xFFFF, group_size & 0xFFFF


def mx_scale_shape(shape: Sequence[int], axis: int, block: int = 32) -> Shape:
    """Return the shape of the paired E8M0 scales of a tensor that is quantized along `axis`."""
    scales = list(shape)
    scales[axis] = ceil_div(scales[axis], 2 * block)
    return (*scales, 2)


def pair_mx_scales(scales: NDArray[Any], axis: int) -> NDArray[Any]:
    """Turn one scale for each block along `axis` into the chip's pairs. A spare slot gets byte 0."""
    blocks = np.moveaxis(scales.view(np.uint8), axis, -1)
    paired = np.zeros(mx_scale_shape(scales.shape, axis, block=1), np.uint8)
    slots = np.moveaxis(paired, axis % scales.ndim, -2)
    slots[..., 0] = blocks[..., 0::2]
    slots[..., : blocks.shape[-1] // 2, 1] = blocks[..., 1::2]
    return paired.view(scales.dtype)


def unpair_mx_scales(paired: NDArray[Any], axis: int, blocks: int) -> NDArray[Any]:
    """Undo `pair_mx_scales`. `axis` is an axis of the quantized tensor, which has `blocks` blocks along it."""
    axis %= paired.ndim - 1
    slots = np.moveaxis(paired, axis, -2)
    return np.moveaxis(slots.reshape(*slots.shape[:-2], 2 * slots.shape[-2])[..., :blocks], -1, axis)

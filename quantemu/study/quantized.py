"""Quantizing activations and weights under a scheme, and counting the values that this loses."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import quantemu
from quantemu import _kernels
from quantemu.formats import E2M1, E4M3, E8M0, ELEMENTS, HIF8, INT4, INT8, DType, code_values
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.layouts import ceil_div
from quantemu.study.schemes import Scaling, Scheme

# Half a step past the largest value: up to here, saturating costs no more than rounding does.
_CLIPPED_ABOVE = {INT8: 127.5, INT4: 7.5, E4M3: 464.0, E2M1: 7.0, HIF8: 40960.0}
_ZERO_IF_CLEAR = {INT8: 0xFF, INT4: 0x0F, E4M3: 0x7F, E2M1: 0x07, HIF8: 0xFF}  # a code's bits, but for a sign of zero


class Quantized(NamedTuple):
    """A matrix with k last: tokens by k, or output channels by k."""

    codes: NDArray[Any]
    scales: NDArray[Any]  # as the operators take them; they flatten to one for each tile, row by row
    dtype: DType
    tile: tuple[int, int]


def pad(matrix: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    if matrix.shape == (rows, columns):
        return matrix
    padded = np.zeros((rows, columns), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def quantize_activations(x: NDArray[Any], scheme: Scheme) -> Quantized:
    """Run the chip's own dynamic quantizer on 16-bit activations."""
    dtype = scheme.activations
    if scheme.scaling is Scaling.MX:
        return Quantized(*quantemu.dynamic_mx_quant(x, dtype, scale_alg=scheme.scale_alg), dtype, (1, MX_BLOCK))
    if scheme.scaling is Scaling.BLOCK:
        return Quantized(*quantemu.dynamic_block_quant(x, dtype, block=(1, SCALE_BLOCK)), dtype, (1, SCALE_BLOCK))
    return Quantized(*quantemu.dynamic_quant(x, dtype, dst_type_max=scheme.amax_target), dtype, (1, x.shape[1]))


def quantize_weights(weight: Floats, scheme: Scheme) -> Quantized:
    """Round float32 weights to nearest, symmetrically, as an offline tool without calibration would."""
    n, k = weight.shape
    dtype = scheme.weights
    if scheme.scaling is Scaling.MX:
        whole_blocks = pad(weight, n, round_up(k, MX_BLOCK))
        codes, exponents = quantemu.dynamic_mx_quant(whole_blocks, dtype, scale_alg=scheme.scale_alg)
        return Quantized(np.ascontiguousarray(codes[:, :k]), exponents, dtype, (1, MX_BLOCK))
    tiles = {Scaling.CHANNEL: (1, k), Scaling.GROUP: (1, OFFSET_GROUP), Scaling.BLOCK: (SCALE_BLOCK, SCALE_BLOCK)}
    tile = tiles[scheme.scaling]
    with _kernels.ieee_mode():
        amax = np.abs(_tiled(weight, tile)).max(axis=(1, 3))
        scales = amax / np.float32(scheme.amax_target or ELEMENTS[dtype].largest)
        if scheme.scaling is Scaling.GROUP:  # the chip reads these from words, which hold ten fraction bits
            scales = (scales.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
        divisors: Floats = np.where(scales > 0, scales, np.float32(1))
        scaled = _tiled(weight, tile) / divisors[:, None, :, None]
    scaled = scaled.reshape(round_up(n, tile[0]), -1)[:n, :k]
    return Quantized(_encode(scaled, dtype), scales, dtype, tile)


def count_losses(values: Floats, quantized: Quantized) -> tuple[int, int]:
    """Count the values that saturated and those that underflowed to zero. `quantized` may have been padded."""
    rows, k = values.shape
    scales = quantized.scales.reshape(len(quantized.scales), -1)
    if quantized.tile[1] == MX_BLOCK and scales.itemsize == 1:
        scales = code_values(E8M0)[scales.view(np.uint8)]
    tile = (quantized.tile[0], min(quantized.tile[1], k))
    magnitudes = np.abs(_tiled(values, tile))
    with _kernels.ieee_mode(), np.errstate(over="ignore"):
        limits = scales[: magnitudes.shape[0], None, : magnitudes.shape[2], None] * _CLIPPED_ABOVE[quantized.dtype]
    saturated = np.count_nonzero(magnitudes > np.where(np.isfinite(limits), limits, np.finfo(np.float32).max))
    is_zero = quantized.codes[:rows, :k].view(np.uint8) & np.uint8(_ZERO_IF_CLEAR[quantized.dtype]) == 0
    underflowed = np.count_nonzero(is_zero & (values != 0))
    return int(saturated), int(underflowed)


def _tiled(matrix: Floats, tile: tuple[int, int]) -> Floats:
    rows, columns = round_up(matrix.shape[0], tile[0]), round_up(matrix.shape[1], tile[1])
    return pad(matrix, rows, columns).reshape(rows // tile[0], tile[0], columns // tile[1], tile[1])


def _encode(values: Floats, dtype: DType) -> NDArray[Any]:
    # Only the multiplying quantizer has INT4, and it names HiFloat8's rounding as it does the others'.
    return quantemu.ascend_quant(values, np.ones(1, np.float32), dtype=dtype)

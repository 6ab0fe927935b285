"""Activations and weights as a linear layer has them, quantized tile by tile."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.cases.random_data import nearest
from quantemu.formats import E8M0, ELEMENTS, FP32, HIF8, DType, code_values
from quantemu.jobs import MX_BLOCK, Floats
from quantemu.layouts import Shape

_HIF8_PEAK = 16.0  # HiFloat8 loses its fraction bits away from 1
_E8M0_BIAS = 127


class Quantized(NamedTuple):
    codes: NDArray[Any]
    scales: Floats  # one for each tile


def activations(random: np.random.Generator, shape: Shape) -> Floats:
    """Return Gaussian rows of unequal sizes."""
    return random.standard_normal(shape, np.float32) * random.uniform(0.5, 1.5, (*shape[:-1], 1)).astype(np.float32)


def weights(random: np.random.Generator, shape: Shape) -> Floats:
    """Return (..., k, n) matrices that keep a product's size near that of the activations."""
    sizes = random.uniform(0.5, 1.5, (*shape[:-2], 1, shape[-1])) / np.sqrt(shape[-2])
    return np.asarray(random.standard_normal(shape, np.float32) * sizes.astype(np.float32))


def peak(dtype: DType) -> float:
    """Return the magnitude that a tile's largest element is scaled to."""
    return _HIF8_PEAK if dtype is HIF8 else float(ELEMENTS[dtype].largest or 1)


def rounded(numbers: NDArray[Any], dtype: DType) -> Floats:
    """Return the float32 values that some numbers have in `dtype`."""
    codes = nearest(numbers, dtype)
    if ELEMENTS[dtype].bits <= 8:
        return np.asarray(code_values(dtype)[codes])
    return np.asarray(codes.view(ELEMENTS[dtype].array_type), np.float32)


def tile_maxima(values: Floats, tile: tuple[int, int]) -> Floats:
    for axis, size in zip((-2, -1), tile, strict=True):
        values = np.maximum.reduceat(values, np.arange(0, values.shape[axis], size), axis)
    return values


def spread(per_tile: Floats, tile: tuple[int, int], shape: Shape) -> Floats:
    """Give each element its tile's value."""
    return per_tile[..., np.arange(shape[-2]) // tile[0], :][..., np.arange(shape[-1]) // tile[1]]


def quantize(
    values: Floats, dtype: DType, tile: tuple[int, int], scale_dtype: DType = FP32, shared: bool = False
) -> Quantized:
    """Give each tile of the last two axes a scale that `scale_dtype` holds. `shared` scales serve every batch."""
    largest = tile_maxima(np.abs(values), tile)
    if shared:
        largest = largest.reshape(-1, *largest.shape[-2:]).max(axis=0)
    if scale_dtype is E8M0:
        scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - np.frexp(peak(dtype))[1])
    else:
        scales = rounded(np.maximum(largest / np.float32(peak(dtype)), np.float32(2**-24)), scale_dtype)
    return Quantized(nearest(values / spread(scales, tile, values.shape), dtype), scales)


def quantize_mx(values: Floats, dtype: DType, axis: int) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return the codes, and the paired E8M0 codes of the scales, of blocks along axis -1 or -2."""
    codes, scales = quantize(values, dtype, (1, MX_BLOCK) if axis == -1 else (MX_BLOCK, 1), E8M0)
    return codes, layouts.pair_mx_scales((np.frexp(scales)[1] - 1 + _E8M0_BIAS).astype(np.uint8), axis)

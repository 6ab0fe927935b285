"""A layer's weight as codes and scales, and how a scheme rounds a float weight to them."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import quantemu
from quantemu import _kernels
from quantemu.formats import E2M1, E4M3, E8M0, ELEMENTS, HIF8, INT4, INT8, DType, code_values
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.layouts import ceil_div
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.ops.scale_words import cut_scale
from quantemu.study.errors import StudyError
from quantemu.study.schemes import Method
from quantemu.torch.bridge import as_array

Array = NDArray[Any]
_VALUES_AT_A_TIME = 1 << 18  # so that the temporaries stay in the cache
_TILE_COLUMNS = {Scaling.GROUP: OFFSET_GROUP, Scaling.BLOCK: SCALE_BLOCK, Scaling.MX: MX_BLOCK}
# Half a step past the largest value: up to here, saturating costs no more than rounding does.
_CLIPPED_ABOVE = {INT8: 127.5, INT4: 7.5, E4M3: 464.0, E2M1: 7.0, HIF8: 40960.0}
_ZERO_IF_CLEAR = {INT8: 0xFF, INT4: 0x0F, E4M3: 0x7F, E2M1: 0x07, HIF8: 0xFF}  # a code's bits, but for a sign of zero


class QuantizedWeight(NamedTuple):
    """All that a scheme makes, or a checkpoint holds, of one linear layer."""

    codes: Array  # (n, k), one value to an element
    scales: Array  # one for each tile, as a matrix: float32, or for MX the E8M0 bytes
    bias: Array | None = None  # float32, or int32 to be added to the integer sums
    input_scale: float = 1.0  # of static activations, and already a factor of `scales`
    input_offset: int = 0
    correction: Floats | None = None  # (n, parts), whose rows sum to what undoes the A8W4 kernel's shift by 8
    losses: tuple[int, int] | None = None  # how many values saturated and underflowed, if that is known


def joined(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Stack the output channels of dynamic weights without biases."""
    corrections = [weight.correction for weight in weights if weight.correction is not None]
    return QuantizedWeight(
        np.concatenate([weight.codes for weight in weights]),
        np.concatenate([weight.scales for weight in weights]),
        correction=np.concatenate(corrections) if corrections else None,
    )


def pad(matrix: Array, rows: int, columns: int) -> Array:
    if matrix.shape == (rows, columns):
        return matrix
    padded = np.zeros((rows, columns), matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _tile_rows(method: Method) -> int:
    return SCALE_BLOCK if method.scaling is Scaling.BLOCK else 1


def _tile_columns(scaling: Scaling, otherwise: int) -> int:
    return _TILE_COLUMNS.get(scaling, otherwise)


def tile_counts(method: Method, n: int, k: int) -> tuple[int, int]:
    """Return the shape of the scales of an (n, k) weight."""
    return ceil_div(n, _tile_rows(method)), ceil_div(k, _tile_columns(method.scaling, k))


def round_weight(weight: Tensor, bias: Tensor | None, method: Method, dtype: torch.dtype) -> QuantizedWeight:
    """Round an (n, k) weight as a tool would without calibration.

    A method of vllm-ascend's starts from the model in `dtype`, and gets the bits of msmodelslim's min-max checkpoints.
    """
    held, rule = (dtype, _min_max) if method.name else (torch.float32, _nearest)
    n, k = weight.shape
    whole = round_up(k, _tile_columns(method.scaling, 2))  # the quantizers make INT4 in pairs
    codes = np.empty((n, k), ELEMENTS[method.weights].array_type)
    scales, losses, step = [], np.zeros(2, int), round_up(ceil_div(_VALUES_AT_A_TIME, k), _tile_rows(method))
    with _kernels.ieee_mode(), np.errstate(divide="ignore", over="ignore"):
        for at in range(0, n, step):
            values = as_array(weight[at : at + step].to(held).float().contiguous())
            if not np.isfinite(values).all():
                raise StudyError(f"a weight is NaN or infinite in {held}")
            some_codes, some_scales = rule(pad(values, len(values), whole), method, dtype)
            codes[at : at + step] = some_codes[:, :k]
            scales.append(some_scales)
            losses += count_losses(values, some_codes, some_scales, method.weights, method.scaling)
    rounded_bias = None if bias is None else as_array(bias.to(held).float()).copy()
    return QuantizedWeight(codes, np.concatenate(scales), rounded_bias, losses=(int(losses[0]), int(losses[1])))


def rounded_to(dtype: torch.dtype, values: Array) -> Floats:
    """Return float32 values, rounded to a 16-bit dtype."""
    return as_array(torch.from_numpy(values.astype(np.float32, copy=False)).to(dtype).float())


def _largest(dtype: DType) -> float:
    return ELEMENTS[dtype].largest or 0.0


def _amax(values: Floats, columns: int) -> Floats:
    tiles = torch.from_numpy(values).view(len(values), -1, columns)
    return as_array(tiles.abs().amax(2))


def _min_max(values: Floats, method: Method, dtype: torch.dtype) -> tuple[Array, Array]:
    """msmodelslim computes in the model's dtype, and so rounds after every step."""
    largest, limits = _largest(method.weights), torch.finfo(dtype)
    values = values + np.float32(0)  # makes -0 +0
    if method.scaling is Scaling.CHANNEL:
        amax = _amax(values, values.shape[1])
        if method.weights is E4M3:  # in float16 the tool's own floor vanishes, and it divides by zero
            amax, least = np.maximum(amax, rounded_to(dtype, np.array([1e-12]))), limits.tiny * limits.eps
        else:
            least = 2.0**-23
        scales = np.maximum(rounded_to(dtype, amax / np.float32(largest)), np.float32(least))
        return _encode(rounded_to(dtype, values / scales), method.weights), scales
    amax = _amax(values, MX_BLOCK)
    if method.weights is E2M1:
        amax = rounded_to(dtype, rounded_to(dtype, amax / np.float32(0.875)) + np.float32(9.6e-7))
    logarithms = rounded_to(dtype, np.log2(np.minimum(amax, limits.max), dtype=np.float64))
    exponents = np.maximum(np.floor(logarithms) - np.floor(np.log2(largest)), -127).astype(np.int32)
    scaled = values.reshape(*exponents.shape, MX_BLOCK) * np.ldexp(np.float32(1), -exponents)[..., None]
    high_halves = scaled.reshape(len(values), -1).view("<u2")[:, 1::2]
    return _ties_away(method.weights).take(high_halves), (exponents + 127).astype(np.uint8)


@cache
def _ties_away(dtype: DType) -> Array:
    """Return the nearest code for each high half of a float32. A set low bit moves a tie, and no more, outwards."""
    largest = _largest(dtype)
    values = (np.arange(1 << 16, dtype=np.uint32) << 16 | 1).view(np.float32)
    with np.errstate(invalid="ignore"):
        return values.clip(-largest, largest).astype(ELEMENTS[dtype].array_type)


def _nearest(values: Floats, method: Method, _: torch.dtype) -> tuple[Array, Array]:
    """Round to nearest from float32, with the largest magnitude of each tile at the top of the range."""
    if method.scaling is Scaling.MX:
        codes, paired = quantemu.dynamic_mx_quant(values, method.weights, scale_alg=method.scale_alg)
        return codes, paired.view(np.uint8).reshape(len(values), -1)[:, : values.shape[1] // MX_BLOCK]
    if method.scaling is Scaling.BLOCK:
        with quantemu.soc("Ascend950"):  # the only chip with square tiles
            return quantemu.dynamic_block_quant(values, method.weights, block=(SCALE_BLOCK, SCALE_BLOCK))
    columns = _tile_columns(method.scaling, values.shape[1])
    scales = _amax(values, columns) / np.float32(method.amax_target or _largest(method.weights))
    if method.scaling is Scaling.GROUP:  # the chip reads these from words, which hold ten fraction bits
        scales = cut_scale(scales)
    scaled: Array = values.reshape(*scales.shape, columns) / np.where(scales > 0, scales, np.float32(1))[..., None]
    return _encode(scaled.reshape(values.shape), method.weights), scales


def _encode(values: Floats, dtype: DType) -> Array:
    # Only the multiplying quantizer has INT4, and it names HiFloat8's rounding as it does the others'.
    return quantemu.ascend_quant(values, np.ones(1, np.float32), dtype=dtype)


def count_losses(values: Floats, codes: Array, scales: Array, dtype: DType, scaling: Scaling) -> tuple[int, int]:
    """Count the values that saturated and those that underflowed to zero. Codes and scales may have been padded."""
    rows, k = values.shape
    scales = scales.reshape(len(scales), -1)
    if scaling is Scaling.MX:
        scales = code_values(E8M0)[scales.view(np.uint8)]
    if len(scales) < rows:
        scales = scales.repeat(SCALE_BLOCK, axis=0)[:rows]
    columns = min(_tile_columns(scaling, k), k) if scales.shape[1] > 1 else k
    magnitudes = np.abs(pad(values, rows, round_up(k, columns))).reshape(rows, -1, columns)
    with np.errstate(over="ignore"):
        limits = scales[:, : magnitudes.shape[1], None] * np.float32(_CLIPPED_ABOVE[dtype])
    saturated = np.count_nonzero(magnitudes > np.where(np.isfinite(limits), limits, np.finfo(np.float32).max))
    is_zero = codes[:, :k].view(np.uint8) & np.uint8(_ZERO_IF_CLEAR[dtype]) == 0
    return int(saturated), int(np.count_nonzero(is_zero & (values != 0)))

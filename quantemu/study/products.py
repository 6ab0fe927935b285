"""One linear layer's weight as the chip holds it, and the operator calls that use it.

The calls are vllm-ascend's, made through the NumPy API so that the weight is converted once.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import quantemu
from quantemu import _kernels
from quantemu.chips import ASCEND_910B, Chip
from quantemu.formats import BF16, E2M1, FP16, FP32, HIF8, INT4, DType
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.layouts import CARRIED, nz_block_width, pair_mx_scales
from quantemu.ops.grouped.gelu_quant import N_MULTIPLE as GELU_MULTIPLE
from quantemu.ops.quant_matmul.modes import INNER_LIMIT, Scaling
from quantemu.study.schemes import Bias, Method
from quantemu.study.weights import Array, QuantizedWeight, count_losses, pad, round_up, round_weight, tile_counts
from quantemu.torch.bridge import as_array, as_tensor

_FLOAT16_BUDGET = 32768.0  # half of float16's range, which leaves room for the roundings of a running sum
_BIAS_DIGITS = 6  # in base 8; the last one's place, 8 ** -5, is the smallest that E4M3 holds beside a 1
_OUTPUT_DTYPES = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
Activations = tuple[Array, Array | None]  # codes, and their scales unless those are static


class _Part(NamedTuple):
    """One operator call's share of k. There is more than one only past the chip's longest k."""

    columns: slice
    weight: Any
    scales: Array


class Product:
    """x @ weight.T + bias in `dtype`. Make it and use it with its chip chosen.

    Where the chip would refuse the method's own call, it takes the nearest legal form, and `notes` says how.
    """

    def __init__(
        self, weight: QuantizedWeight, method: Method, chip: Chip, dtype: torch.dtype, multiple: int = 1
    ) -> None:
        self.method, self.dtype = method, dtype
        self.notes: list[str] = []
        self._output_dtype: DType = FP16 if method.float16_output else _OUTPUT_DTYPES[dtype]
        self._code_dtype = HIF8 if method.activations is HIF8 else None  # the one that an array cannot tell
        self._outputs, inputs = weight.codes.shape
        self.n, self.k, longest_k = _legal_shape(method, chip, self._outputs, inputs, multiple)
        if (self.n, self.k) != weight.codes.shape:
            self.notes.append("padded with zeros")
        if self.k > longest_k:
            self.notes.append("k is split over several calls")

        codes = pad(weight.codes, self.n, self.k)
        scales = pad(weight.scales, *tile_counts(method, self.n, self.k))
        self._token_factor = None
        if method.scaling is Scaling.GROUP:
            scales, self._token_factor = _fit_float16(codes, scales)
        if method.half_scale:
            scales = as_array(as_tensor(scales).to(dtype))
        if method.static:
            inverse = 1 / torch.tensor(weight.input_scale, dtype=dtype).repeat(self.k)
            self._static = as_array(inverse), as_array(torch.full_like(inverse, weight.input_offset))
        # A static layer's float bias is compressed-tensors', whose scale is in the layer's dtype too.
        if dtype is torch.float16 and (method.half_scale or (method.static and not _has_integer_bias(weight))):
            scales = scales.astype(np.float32)
            self.notes.append("the scale is float32, as the chip takes no float16 one")
        if dtype is torch.float16 and method.static and _has_integer_bias(weight):
            scales = scales.view(np.uint32).astype(np.int64)  # scale words of bare bits, as msmodelslim saves them
        self.parts = [self._part(codes, scales, slice(at, at + longest_k)) for at in range(0, self.k, longest_k)]
        self._place_bias(weight.bias, chip)

    def _part(self, codes: Array, scales: Array, columns: slice) -> _Part:
        method, codes = self.method, codes[:, columns]
        if method.scaling is Scaling.GROUP:
            groups = slice(columns.start // OFFSET_GROUP, columns.stop // OFFSET_GROUP)
            return _Part(columns, quantemu.pack_int4(codes.T), np.ascontiguousarray(scales[:, groups].T))
        if method.scaling is Scaling.MX:
            scales = pair_mx_scales(scales, 1)
        scales = scales[:, 0] if method.scaling is Scaling.CHANNEL else scales.swapaxes(0, 1)
        if not method.nz:
            return _Part(columns, np.ascontiguousarray(codes).T, scales)
        c0 = nz_block_width(method.weights, method.activations)
        return _Part(columns, quantemu.to_nz(codes.T, transposed=True, dtype=method.weights, c0=c0), scales)

    def _place_bias(self, bias: Array | None, chip: Chip) -> None:
        method = self.method
        self._bias: Array | None = None
        self._late_bias: Tensor | None = None
        if bias is None and method.scaling is Scaling.BLOCK and chip is ASCEND_910B:  # its kernel always reads one
            bias = np.zeros(self._outputs, np.float32)
        if bias is None:
            return
        refused = method.static and self.dtype is torch.float16 and bias.dtype != np.int32
        if refused:
            self.notes.append("the bias is added afterwards, as the chip takes only an integer one")
        if method.bias is Bias.AFTER or len(self.parts) > 1 or refused:
            self._late_bias = as_tensor(bias).to(self.dtype if method.name else torch.float32)
            return
        self._bias = np.pad(bias, (0, self.n - len(bias)))
        if method.bias is Bias.HALF and bias.dtype != np.int32:
            self._bias = as_array(as_tensor(self._bias).to(self.dtype))
            if method.scaling is Scaling.MX:
                self._bias = self._bias[None]
                self.notes.append("the bias is [1, N], as the chip refuses [N]")

    def quantize(self, x: Array) -> Activations:
        """Run the chip's quantizer on 16-bit rows."""
        method, x = self.method, pad(x, len(x), self.k)
        if method.static:
            return quantemu.ascend_quant(x, *self._static), None
        if method.scaling is Scaling.MX:
            return quantemu.dynamic_mx_quant(
                x, method.activations, scale_alg=method.scale_alg, round_mode=method.round_mode
            )
        if method.scaling is Scaling.BLOCK:
            return quantemu.dynamic_block_quant(x, method.activations, block=(1, SCALE_BLOCK))
        return quantemu.dynamic_quant(x, method.activations, dst_type_max=method.amax_target)

    def count_losses(self, x: Floats, quantized: Activations) -> tuple[int, int]:
        """Count the inputs that saturated and those that underflowed."""
        codes, scales = quantized
        if scales is None:
            inverse, offset = (np.float32(vector[0]) for vector in self._static)
            saturated = np.count_nonzero(np.abs(x * inverse + (offset + 0.5)) > 128)
            return int(saturated), int(np.count_nonzero((codes[:, : x.shape[1]] == offset) & (x != 0)))
        return count_losses(x, codes, scales, self.method.activations, self.method.scaling)

    def apply(self, x: Array) -> tuple[Activations, Array]:
        quantized = self.quantize(x)
        return quantized, self.multiply(quantized)

    def multiply(self, x: Activations) -> Array:
        codes, scales = x
        if self._token_factor is not None and scales is not None:
            with _kernels.ieee_mode():
                scales = scales[:, None] * self._token_factor
        first, *others = [
            quantemu.quant_matmul(
                codes[:, columns],
                weight,
                weight_scales,
                x1_scale=scales,
                bias=self._bias,
                out_dtype=self._output_dtype,
                x1_dtype=self._code_dtype,
            )[:, : self._outputs]
            for columns, weight, weight_scales in self.parts
        ]
        if not others and self._late_bias is None and not self.method.float16_output:
            return first
        y = sum(map(as_tensor, others), as_tensor(first).float()) if others else as_tensor(first)
        if self.method.float16_output:
            y = y.to(self.dtype)
        return as_array((y if self._late_bias is None else y + self._late_bias).to(self.dtype))

    def integer_sums(self, x: Activations) -> tuple[Tensor, Tensor]:
        """Return an INT8 product unscaled, and the weight's scales as float32."""
        (part,) = self.parts
        sums = quantemu.quant_matmul(x[0], part.weight, part.scales, out_dtype="int32")
        return as_tensor(sums[:, : self._outputs]), as_tensor(part.scales[: self._outputs]).float()


def _has_integer_bias(weight: QuantizedWeight) -> bool:
    return weight.bias is not None and weight.bias.dtype == np.int32


def _legal_shape(method: Method, chip: Chip, n: int, k: int, multiple: int) -> tuple[int, int, int]:
    """Return the least n and k that the method's mode takes, and the longest k of one call."""
    mode, packs = method.mode_on(chip), method.weights is INT4  # eight values to an int32, along k or else n
    packs_n = packs and method.activations is not INT4
    k_multiple = max(mode.k_multiple, multiple, CARRIED if packs else 4 if method.weights is E2M1 else 1)
    n_multiple = max(mode.n_multiple, multiple, mode.nz_n_multiple if method.nz else 1, CARRIED if packs_n else 1)
    least = 2 if method.nz else 1
    n, k = round_up(max(n, least), n_multiple), round_up(max(k, least), k_multiple)
    longest = mode.most_k or (INNER_LIMIT if packs and mode.limits_inner_axis else k)
    return n, k, longest // k_multiple * k_multiple


def _fit_float16(codes: Array, scales: Floats) -> tuple[Floats, np.float32]:
    """Scale INT4 weights' scales by a power of two, and return its inverse for the activations' scales.

    The chip sums each half of an activation, at most 8 in size, times the scaled weights in float16. This puts the
    largest sum that any input can give at the top of that range, which also keeps small sums clear of the bottom.
    """
    magnitudes = np.abs(codes.astype(np.int8)).reshape(*scales.shape, -1).sum(axis=2)
    with _kernels.ieee_mode():
        largest_sum = 8 * float((magnitudes * scales.astype(np.float64)).sum(axis=1).max())
        exponent = min(int(np.frexp(_FLOAT16_BUDGET / largest_sum)[1]) - 1, 100) if largest_sum else 0
        return np.ldexp(scales, exponent), np.float32(2.0**-exponent)


class GeluProduct(Product):
    """An MX up-projection for the grouped GELU operator, which has no bias: one more block of k carries it instead."""

    def __init__(self, values: Tensor, bias: Tensor | None, method: Method, chip: Chip, dtype: torch.dtype) -> None:
        n, k = values.shape
        matrix = pad(as_array(values.float()), round_up(n, GELU_MULTIPLE), k)
        self._places = None if bias is None else as_array((0.125 ** torch.arange(_BIAS_DIGITS)).to(dtype))
        if bias is not None:
            digits = pad(_octal_digits(as_array(bias.float())), len(matrix), MX_BLOCK)
            matrix = np.hstack([pad(matrix, len(matrix), round_up(k, MX_BLOCK)), digits])
        self.weight = round_weight(as_tensor(matrix), None, method, dtype)
        super().__init__(self.weight, method, chip, torch.float32)
        self._outputs = n
        self._expert = replace(self.parts[0].weight, shape=(1, self.k, self.n))

    def quantize(self, x: Array) -> Activations:
        extended = pad(x, len(x), self.k)
        if self._places is not None:
            extended[:, -MX_BLOCK : _BIAS_DIGITS - MX_BLOCK] = self._places
        return super().quantize(extended)

    def activate(self, x: Activations) -> Activations:
        """Return GELU of the product, quantized, with its padding."""
        codes, scales = x
        assert scales is not None
        rows = np.array([len(codes)], np.int64)
        return quantemu.grouped_matmul_activation_quant(codes, self._expert, scales, self.parts[0].scales[None], rows)


def _octal_digits(values: Floats) -> Floats:
    """Return d with values = sum of d[:, i] / 8 ** i to 18 bits. A row of d is exact as one block of MXFP8."""
    fractions, exponents = np.frexp(np.abs(values))
    whole = np.ldexp(fractions, 3 * _BIAS_DIGITS).astype(np.int64)
    digits = (whole[:, None] >> 3 * np.arange(_BIAS_DIGITS)[::-1]) & 7
    signed: Floats = np.copysign(np.ldexp(digits.astype(np.float32), exponents[:, None] - 3), values[:, None])
    return signed

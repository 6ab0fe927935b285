"""One layer's weight as the chip holds it, and the operator calls that use it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import quantemu
from quantemu import _kernels
from quantemu.formats import E2M1, E4M3, INT4
from quantemu.jobs import MX_BLOCK, Floats
from quantemu.study.quantized import Quantized, count_losses, pad, quantize_activations, quantize_weights, round_up
from quantemu.study.schemes import Bias, Limits, Scaling, Scheme

_FLOAT16_BUDGET = 32768.0  # half of float16's range, which leaves room for the roundings of a running sum
_BIAS_DIGITS = 6  # in base 8; the last one's place, 8 ** -5, is the smallest that E4M3 holds beside a 1


class Part(NamedTuple):
    """One operator call's share of k. There is more than one only past the chip's longest k."""

    columns: slice
    weight: Any
    scales: NDArray[Any]


class Product:
    """x @ weight.T + bias, for a float32 weight of shape (n, k). Make it and use it with its chip chosen."""

    def __init__(self, weight: Floats, bias: Floats | None, scheme: Scheme, limits: Limits, dtype: str) -> None:
        self.scheme = scheme
        self._outputs, self.dtype = len(weight), np.dtype(dtype)
        least = 2 if limits.nz else 1
        self.n = round_up(max(weight.shape[0], least), limits.n_multiple)
        self.k = round_up(max(weight.shape[1], least), limits.k_multiple)
        quantized = quantize_weights(pad(weight, self.n, self.k), self.scheme)
        self.saturated, self.underflowed = count_losses(weight, quantized)

        self._token_factor = np.float32(1)
        if self.scheme.scaling is Scaling.GROUP:
            quantized, self._token_factor = _fit_float16(quantized)
        step = limits.longest_k or self.k
        self.parts = [self._part(quantized, slice(at, at + step), limits.nz) for at in range(0, self.k, step)]

        if bias is None and limits.needs_bias:
            bias = np.zeros(self._outputs, np.float32)
        self.bias: NDArray[Any] | None = None
        self._late_bias = None
        if bias is not None and (self.scheme.bias is Bias.AFTER or len(self.parts) > 1):
            self._late_bias = bias.copy()
        elif bias is not None:
            self.bias = np.pad(bias, (0, self.n - len(bias)))
            if self.scheme.bias is Bias.NARROW:
                with _kernels.ieee_mode():
                    self.bias = self.bias.astype(dtype)[None]

    def _part(self, quantized: Quantized, columns: slice, nz: bool) -> Part:
        codes, scales = quantized.codes[:, columns], quantized.scales
        if self.scheme.scaling is Scaling.GROUP:
            groups = slice(columns.start // quantized.tile[1], columns.stop // quantized.tile[1])
            return Part(columns, quantemu.pack_int4(codes.T), np.ascontiguousarray(scales[:, groups].T))
        scales = scales[:, 0] if self.scheme.scaling is Scaling.CHANNEL else scales.swapaxes(0, 1)
        if not nz:
            return Part(columns, np.ascontiguousarray(codes).T, scales)
        c0 = 32 if (self.scheme.activations, quantized.dtype) == (E4M3, E2M1) else None
        return Part(columns, quantemu.to_nz(codes.T, transposed=True, dtype=quantized.dtype, c0=c0), scales)

    def quantize(self, x: NDArray[Any]) -> Quantized:
        return quantize_activations(pad(x, len(x), self.k), self.scheme)

    def multiply(self, x: Quantized) -> NDArray[Any]:
        x_scales = x.scales
        if self.scheme.scaling is Scaling.GROUP:
            with _kernels.ieee_mode():
                x_scales = x_scales[:, None] * self._token_factor
        terms = [
            quantemu.quant_matmul(
                x.codes[:, part.columns],
                part.weight,
                part.scales,
                x1_scale=x_scales,
                bias=self.bias,
                out_dtype=self.dtype,
                x1_dtype=x.dtype,
            )[:, : self._outputs]
            for part in self.parts
        ]
        if self._late_bias is not None:
            terms.append(self._late_bias)
        if len(terms) == 1:
            return terms[0]
        with _kernels.ieee_mode(), np.errstate(all="ignore"):
            return sum(terms[1:], terms[0].astype(np.float32)).astype(self.dtype)


def _fit_float16(weight: Quantized) -> tuple[Quantized, np.float32]:
    """Scale INT4 weights' scales by a power of two, and return its inverse for the activations' scales.

    The chip sums each half of an activation, at most 8 in size, times the scaled weights in float16. This puts the
    largest sum that any input can give at the top of that range, which also keeps small sums clear of the bottom.
    """
    assert weight.dtype is INT4
    magnitudes = np.abs(weight.codes.astype(np.int8)).reshape(*weight.scales.shape, -1).sum(axis=2)
    with _kernels.ieee_mode():
        largest_sum = 8 * float((magnitudes * weight.scales.astype(np.float64)).sum(axis=1).max())
        exponent = min(int(np.frexp(_FLOAT16_BUDGET / largest_sum)[1]) - 1, 100) if largest_sum else 0
        return weight._replace(scales=np.ldexp(weight.scales, exponent)), np.float32(2.0**-exponent)


class GeluProduct(Product):
    """An MX up-projection for the grouped operator, which has no bias: one more block of k carries it instead."""

    def __init__(self, weight: Floats, bias: Floats | None, scheme: Scheme, limits: Limits, dtype: str) -> None:
        self._places = None if bias is None else (0.125 ** np.arange(_BIAS_DIGITS)).astype(dtype)
        if bias is not None:
            n, k = weight.shape
            weight = np.hstack([pad(weight, n, round_up(k, MX_BLOCK)), pad(_octal_digits(bias), n, MX_BLOCK)])
        super().__init__(weight, None, scheme, limits, "float32")
        self._expert = replace(self.parts[0].weight, shape=(1, self.k, self.n))

    def quantize(self, x: NDArray[Any]) -> Quantized:
        extended = pad(x, len(x), self.k)
        if self._places is not None:
            extended[:, -MX_BLOCK : _BIAS_DIGITS - MX_BLOCK] = self._places
        return quantize_activations(extended, self.scheme)

    def activate(self, x: Quantized) -> Quantized:
        """Return GELU of the product, quantized, with its padding."""
        codes, scales = quantemu.grouped_matmul_activation_quant(
            x.codes,
            self._expert,
            x.scales,
            self.parts[0].scales[None],
            np.array([len(x.codes)], np.int64),
            scale_alg=self.scheme.scale_alg,
        )
        return Quantized(codes, scales, x.dtype, x.tile)


def _octal_digits(values: Floats) -> Floats:
    """Return d with values = sum of d[:, i] / 8 ** i to 18 bits. A row of d is exact as one block of MXFP8."""
    fractions, exponents = np.frexp(np.abs(values))
    whole = np.ldexp(fractions, 3 * _BIAS_DIGITS).astype(np.int64)
    digits = (whole[:, None] >> 3 * np.arange(_BIAS_DIGITS)[::-1]) & 7
    signed: Floats = np.copysign(np.ldexp(digits.astype(np.float32), exponents[:, None] - 3), values[:, None])
    return signed

"""The quantizers, dequantizers and packers on a K x N matrix, and the NumPy copy that they are compared with."""

from functools import cache, partial

import numpy as np

import quantemu as q

from .workloads import BFLOAT16, K, N, Work, activations, on, scales


def _values(rows):
    return (activations(rows, N),)


def _static(rows):
    return activations(rows, N), scales(N).astype(BFLOAT16)


def _after(function, make=_values, **options):
    """Return a maker of the arguments that are a function's results."""

    def results(rows):
        made = on("Ascend950", function, *make(rows), **options)()
        return made if isinstance(made, tuple) else (made,)

    return cache(results)


_int8, _int4 = _after(q.dynamic_quant), _after(q.dynamic_quant, dtype="int4")


def _codes(make):
    return lambda rows: make(rows)[:1]


def _static_codes(rows):
    return _int8(rows)[0], scales(N)


# The function, what makes its arguments, and the bytes to an element in the larger of its input and output.
CONVERSIONS = {
    "dynamic_quant": (q.dynamic_quant, _values, 2),
    "dynamic_quant to INT4": (partial(q.dynamic_quant, dtype="int4"), _values, 2),
    "dynamic_quant to HiFloat8": (partial(q.dynamic_quant, dtype="hifloat8"), _values, 2),
    "dynamic_quant per channel": (partial(q.dynamic_quant, quant_mode="perchannel"), _values, 2),
    "dynamic_quant_asymmetric": (q.dynamic_quant_asymmetric, _values, 2),
    "dynamic_block_quant": (q.dynamic_block_quant, _values, 2),
    "ascend_quant": (q.ascend_quant, _static, 2),
    "quantize": (q.quantize, _static, 2),
    "dynamic_mx_quant": (q.dynamic_mx_quant, _values, 2),
    "dynamic_mx_quant down columns": (partial(q.dynamic_mx_quant, axis=0), _values, 2),
    "dynamic_mx_quant to FP4": (partial(q.dynamic_mx_quant, dtype="float4_e2m1fn"), _values, 2),
    "dynamic_dequant": (q.dynamic_dequant, _int8, 4),
    "block_dequant": (q.block_dequant, _after(q.dynamic_block_quant), 4),
    "mx_dequant": (q.mx_dequant, _after(q.dynamic_mx_quant), 4),
    "ascend_dequant": (q.ascend_dequant, _static_codes, 4),
    "dequantize": (q.dequantize, _static_codes, 4),
    "to_nz": (q.to_nz, _codes(_int8), 1),
    "to_nz of INT4": (q.to_nz, _codes(_int4), 1),
    "from_nz": (q.from_nz, _after(q.to_nz, _codes(_int8)), 1),
    "pack_int4": (q.pack_int4, _codes(_int4), 1),
    "unpack_int4": (q.unpack_int4, _after(q.pack_int4, _codes(_int4), carrier=np.uint8), 1),
}


def convert(name, transposed=False, rows=K):
    """With `transposed`, the input has the same values but its columns are contiguous."""
    function, make, _ = CONVERSIONS[name]
    x, *others = make(rows)
    if transposed:
        x = np.asfortranarray(x.view(f"u{x.itemsize}")).view(x.dtype)
    return Work(on("Ascend950", function, x, *others), rows * N)


def copy(width, rows=K):
    return Work(np.ones((rows, N), f"u{width}").copy, rows * N)

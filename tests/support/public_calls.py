"""A seeded call of each public function, on inputs whose results a wrong floating-point mode would change."""

import hashlib
from functools import cache, partial

import ml_dtypes
import numpy as np

import quantemu

BFLOAT16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
M, K, N = 48, 1024, 256  # enough work for two threads


def _with_tiny(rng, shape, dtype=np.float32):
    """Positive scales, of which a third are subnormal."""
    return (rng.uniform(0.001, 0.01, shape) * rng.choice([1, 1, 1e-37], shape)).astype(dtype)


def _matmuls(rng):
    x, w = rng.integers(-128, 128, (M, K), np.int8), rng.integers(-128, 128, (K, N), np.int8)
    x4, w4 = (x >> 4).astype(ml_dtypes.int4), (w >> 4).astype(ml_dtypes.int4)
    x8, w8, w_fp4 = (rng.standard_normal(s).astype(t) for s, t in [((M, K), E4M3), ((K, N), E4M3), ((K, N), E2M1)])
    x_mx, w_mx = rng.integers(54, 58, (M, K // 64, 2), np.uint8), rng.integers(58, 70, (K // 64, N, 2), np.uint8)
    x_mx, w_mx = x_mx.view(ml_dtypes.float8_e8m0fnu), w_mx.view(ml_dtypes.float8_e8m0fnu)
    scales, call = partial(_with_tiny, rng), partial(partial, quantemu.quant_matmul, out_dtype=BFLOAT16)
    both = {
        "per token": call(x, w, scales(N), x1_scale=scales(M), bias=scales(N)),
        "Python floats": call(x, w, scales(N, float).tolist(), x1_scale=scales(M, float).tolist()),
        "one scale": call(x, w, np.array([1e-39], np.float32)),
        "bfloat16 scales": call(x, w, scales(N, BFLOAT16)),
        "requantize": call(x, w, scales(N) / 8, x2_offset=np.arange(N, dtype=np.float32) / 4, out_dtype=np.int8),
        "per block": call(x, w.T.copy(), scales((2, 8)), x1_scale=scales((M, 8)), bias=scales(N), transpose_x2=True),
        "A4W4": call(
            x4, w4.T.copy(), scales((4, N)), x1_scale=scales(M), x2_offset=scales((4, N), np.float16), transpose_x2=True
        ),
    }
    for chip in ("Ascend910B", "Ascend950"):
        yield from ((f"{chip} {name}", chip, {}, function) for name, function in both.items())
    yield "A8W4", "Ascend910B", {}, call(x, w4, scales((4, N)), x1_scale=scales(M), y_offset=scales(N))
    floating = {
        "MXFP8": call(x8, w8, w_mx, x1_scale=x_mx, bias=scales(N) * np.float32(1e-36), out_dtype=np.float32),
        "two scales": call(x8, w8, np.float32([3e-20]), x1_scale=np.float32([7e-20]), out_dtype=np.float32),
        "FP8 per block": call(x8, w8, scales((8, 2)), x1_scale=scales((M, 8)), out_dtype=np.float32),
        "MX A8W4": call(
            x8, w_fp4.T.copy(), w_mx.swapaxes(0, 1), x1_scale=x_mx, bias=scales(N, BFLOAT16), transpose_x2=True
        ),
        "scaled FP4": call(x8, w_fp4.T.copy(), scales((N, 32), np.float16) * 99, y_scale=scales(N), transpose_x2=True),
        "grouped": partial(
            quantemu.grouped_matmul_activation_quant,
            *(x8, w8[None], np.full_like(x_mx, 0.25), np.full_like(w_mx[None], 0.25), [M]),
            scale_alg=1,
        ),
    }
    for accumulator in ("truncating", "fp32", "rounded"):
        options = {"accumulator": accumulator}
        yield from ((f"{name} {accumulator}", "Ascend950", options, function) for name, function in floating.items())


def _quantizers(rng):
    x = (rng.standard_normal((256, K)) * rng.choice([1, 1, 1e-36, 1e-38], (256, 1))).astype(BFLOAT16)
    codes, scales = rng.integers(-128, 128, x.shape, np.int8), partial(_with_tiny, rng)
    both = {
        "dynamic_quant": partial(quantemu.dynamic_quant, x, smooth_scales=scales(K, BFLOAT16)),
        "asymmetric": partial(quantemu.dynamic_quant_asymmetric, x),
        "block": partial(quantemu.dynamic_block_quant, x, min_scale=0.3),
        "ascend_quant": partial(quantemu.ascend_quant, x.astype(np.float32), 5.1, 0.3, sqrt_mode=True),
        "quantize": partial(quantemu.quantize, x, scales(K, BFLOAT16), np.full(K, 3, np.int8)),
    }
    for chip in ("Ascend910B", "Ascend950"):
        yield from ((f"{chip} {name}", chip, {}, function) for name, function in both.items())
    mx_codes = quantemu.dynamic_mx_quant(x, scale_alg=1)
    others = {
        "MX ceiling": partial(quantemu.dynamic_mx_quant, x, scale_alg=1),
        "MX limit": partial(quantemu.dynamic_mx_quant, x, E2M1, axis=0, scale_alg=2, dst_type_max=9.1),
        "words": partial(quantemu.trans_quant_param, scales(N, float).tolist(), [0.5, 1.5] * (N // 2), round_mode=1),
        "dynamic_dequant": partial(quantemu.dynamic_dequant, codes, scales(256), scales(256)),
        "mx_dequant": partial(quantemu.mx_dequant, *mx_codes),
        "block_dequant": partial(quantemu.block_dequant, codes, scales((256, 8))),
        "ascend_dequant": partial(quantemu.ascend_dequant, codes, 5.1, 0.3),
        "dequantize": partial(quantemu.dequantize, codes, scales(K), 3),
    }
    yield from ((name, "Ascend950", {}, function) for name, function in others.items())


@cache
def public_calls():
    """Return (name, chip, options, function) for each call. Make them before changing the floating-point mode."""
    rng = np.random.default_rng(0)
    return [*_matmuls(rng), *_quantizers(rng)]


def digest(call):
    _, chip, options, function = call
    with quantemu.soc(chip, **options):
        result = function()
    arrays = result if isinstance(result, tuple) else (result,)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def digests():
    return {call[0]: digest(call) for call in public_calls()}

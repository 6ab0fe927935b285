"""Seeded inputs, and quantemu's calls on them. Each maker returns a `Work` whose weights are already prepared."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

import quantemu
from quantemu import aclnn

THREADS = 2
SIZE = 4096
K, N = 3584, 4864  # of a language model's layer
BFLOAT16 = ml_dtypes.bfloat16
LAYOUTS = ("transposed", "NZ", "NZ transposed")
# The chip, the weights' dtype, and whether the scales are MX.
SCHEMES = {
    "INT8": ("Ascend910B", "int8", False),
    "A8W4": ("Ascend910B", "int4", False),
    "FP8": ("Ascend950", "float8_e4m3fn", False),
    "HiFloat8": ("Ascend950", "hifloat8", False),
    "MXFP8": ("Ascend950", "float8_e4m3fn", True),
    "MXFP4": ("Ascend950", "float4_e2m1fn", True),
}


class Work(NamedTuple):
    call: Callable[[], object]
    operations: int  # two for each multiply-add, or else one for each element
    peak: str | None = None  # which of the CPU's peaks it is held against
    context: Callable[[], AbstractContextManager] = nullcontext  # what the calls must be made within


@cache
def gaussian(*shape, outliers=False):
    """With `outliers`, one channel in a hundred is 50 times as large, as in language models' activations."""
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape, np.float32)
    return values * np.where(rng.random(shape[-1]) < 0.01, np.float32(50), np.float32(1)) if outliers else values


@cache
def activations(m, k):
    """bfloat16 with heavy tails and channels of very different sizes, as in a language model."""
    rng = np.random.default_rng((m, k))
    return (rng.standard_t(4, (m, k)) * rng.lognormal(0, 0.5, k)).astype(BFLOAT16)


@cache
def integers(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


def scales(*shape):
    return np.random.default_rng(shape).uniform(1e-3, 1e-2, shape).astype(np.float32)


@cache
def mx(*shape, dtype="float8_e4m3fn", outliers=False, size=1.0):
    """Return codes and scales, quantized along the last axis."""
    with quantemu.soc("Ascend950"):
        return quantemu.dynamic_mx_quant(gaussian(*shape, outliers=outliers) * np.float32(size), dtype)


def laid_out(stored, layout, dtype=None):
    """Take (..., n, k) matrices, and return the (..., k, n) weight in the layout."""
    weight = stored.swapaxes(-1, -2)
    if layout.startswith("NZ"):
        return quantemu.to_nz(weight, transposed="transposed" in layout, dtype=dtype)
    return weight if layout == "transposed" else np.ascontiguousarray(weight)


def mx_weight(codes, stored_scales, layout):
    weight_scales = stored_scales.swapaxes(-2, -3)
    return laid_out(codes, layout), weight_scales if "transposed" in layout else np.ascontiguousarray(weight_scales)


def on(chip, function, *arguments, accumulator="truncating", **options):
    """Choose the chip beforehand, so that only the call is timed."""
    with quantemu.soc(chip, accumulator=accumulator):
        return partial(copy_context().run, function, *arguments, **options)


def _integer_matmul(x, weight, weight_scales, n, k=SIZE, **options):
    call = on("Ascend910B", quantemu.quant_matmul, x, weight, weight_scales, out_dtype=BFLOAT16, **options)
    return Work(call, 2 * len(x) * k * n, "int8")


def int8(m, layout, k=SIZE, n=SIZE):
    return _integer_matmul(integers(m, k), laid_out(integers(n, k), layout), scales(n), n, k, x1_scale=scales(m))


def _int4(*shape):
    return (integers(*shape) >> 4).astype(ml_dtypes.int4)


def _both_phases(operator, *arguments):
    """Return a call of both phases, which writes to the last argument."""
    first, second = getattr(aclnn, f"{operator}GetWorkspaceSize"), getattr(aclnn, operator)
    workspace = np.empty(first(*arguments)[0], np.uint8)

    def call():
        size, executor, status = first(*arguments)
        assert (status or second(workspace, size, executor, None)) == 0
        return arguments[-1]

    return call


def a8w4(m, layout, groups=False):
    """Through aclnn, which is given yOffset as the chip is."""
    weight = laid_out(_int4(SIZE, SIZE), layout)
    operator = "aclnnQuantMatmulWeightNz" if layout == "NZ" else "aclnnQuantMatmulV5"
    x_scales, weight_scales = (scales(m, 1), scales(SIZE // 256, SIZE)) if groups else (scales(m), scales(SIZE))
    matrices = integers(m, SIZE), weight if layout == "NZ" else quantemu.pack_int4(weight)
    words = weight_scales.view(np.uint32).astype(np.uint64)
    rest = (None, None, None, scales(SIZE), None, False, False, 256 * groups, np.empty((m, SIZE), BFLOAT16))
    return Work(_both_phases(operator, *matrices, x_scales, words, *rest), 2 * m * SIZE * SIZE, "int8")


def a4w4(m, layout):
    return _integer_matmul(_int4(m, SIZE), laid_out(_int4(SIZE, SIZE), layout), scales(SIZE), SIZE, x1_scale=scales(m))


def a4w4_groups(m):
    x, weight, groups = quantemu.pack_int4(_int4(m, SIZE)), quantemu.pack_int4(_int4(SIZE, SIZE)), (SIZE // 256, SIZE)
    options = {"x1_scale": scales(m, 1), "x2_offset": scales(*groups).astype(np.float16), "transpose_x2": True}
    return _integer_matmul(x, weight, scales(*groups), SIZE, **options)


def per_block(m):
    blocks = SIZE // 128
    options = {"x1_scale": scales(m, blocks), "bias": scales(SIZE), "transpose_x2": True}
    return _integer_matmul(integers(m, SIZE), integers(SIZE, SIZE), scales(blocks, blocks), SIZE, **options)


def mx_matmul(m, layout, accumulator="truncating", dtype="float8_e4m3fn", outliers=False, k=SIZE, n=SIZE):
    x, x_scales = mx(m, k, dtype=dtype, outliers=outliers)
    weight = mx_weight(*mx(n, k, dtype=dtype, outliers=outliers), layout)
    options = {"x1_scale": x_scales, "out_dtype": BFLOAT16, "accumulator": accumulator}
    return Work(on("Ascend950", quantemu.quant_matmul, x, *weight, **options), 2 * m * k * n, "float32")


def expert_inputs(counts, size):
    """The weights are small enough for the sums to lie where GELU bends."""
    return mx(sum(counts), size), mx(len(counts), size, size, size=size**-0.5)


def grouped(counts, size, layout):
    (x, x_scales), stored = expert_inputs(counts, size)
    weight, weight_scales = mx_weight(*stored, layout)
    arguments = (x, weight, x_scales, weight_scales, counts)
    call = on("Ascend950", quantemu.grouped_matmul_activation_quant, *arguments, group_list_type=1)
    return Work(call, 2 * x.size * size, "float32")


def mx_quantize():
    return Work(on("Ascend950", quantemu.dynamic_mx_quant, gaussian(SIZE, SIZE).astype(BFLOAT16)), SIZE * SIZE)


def small_arrays():
    return integers(16, 32), integers(32, 16), scales(16), scales(16)


def small_aclnn_call():
    """Both phases, on the process's chip."""
    rest = (None, None, None, None, None, False, False, 0, np.empty((16, 16), BFLOAT16))
    return Work(_both_phases("aclnnQuantMatmulV5", *small_arrays(), *rest), 2 * 16 * 32 * 16)


def small_numpy_call():
    x, weight, x_scales, weight_scales = small_arrays()
    return _integer_matmul(x, weight, weight_scales, 16, 32, x1_scale=x_scales)._replace(peak=None)


def quantized(values, scheme):
    """Return codes and scales, quantized along the last axis."""
    chip, dtype, is_mx = SCHEMES[scheme]
    return on(chip, quantemu.dynamic_mx_quant if is_mx else quantemu.dynamic_quant, values, dtype)()


@cache
def layer_weight(scheme, n=N, k=K):
    return quantized((gaussian(n, k) * k**-0.5).astype(BFLOAT16), scheme)


@cache
def layer_input(scheme, m):
    return quantized(activations(m, K), "INT8" if scheme == "A8W4" else scheme)


def layer(scheme, m, layout):
    """A language model's linear layer through the NumPy API."""
    (chip, dtype, is_mx), (x, x_scales), (codes, stored_scales) = (
        SCHEMES[scheme],
        layer_input(scheme, m),
        layer_weight(scheme),
    )
    options = {"x1_scale": x_scales, "out_dtype": BFLOAT16}
    named = {"dtype": dtype} if dtype == "hifloat8" else {}  # uint8 codes don't say what they hold
    options |= {f"{side}_dtype": dtype for side in ("x1", "x2") if named}
    weight = mx_weight(codes, stored_scales, layout) if is_mx else (laid_out(codes, layout, **named), stored_scales)
    call = on(chip, quantemu.quant_matmul, x, *weight, **options)
    return Work(call, 2 * m * K * N, "int8" if dtype.startswith("int") else "float32")

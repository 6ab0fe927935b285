"""The shared arithmetic on worked examples, most of which are too short for an operator's checks."""

import numpy as np
import pytest
from support.swiglu_formulas import BFLOAT16, F32, assert_same_bits, from_hex

from quantemu import _kernels, reference
from quantemu.formats import E4M3, FP32, INT8
from quantemu.jobs import CastFloat, ConvertJob, MxQuantize, MxRule, Op, Quantize, ScaleRule, Step
from quantemu.ops.scale_rules import BLOCK_RULE, RowRule
from quantemu.ops.swiglu.arithmetic import Halves, SwiGlu

RULES = dict(
    zip(
        "ABCD",
        map(RowRule.__getitem__, ["MULTIPLY_VIA_FLOAT16", "DIVIDE_WITH_INVERSE_LIMIT", "MULTIPLY", "DIVIDE"]),
        strict=True,
    )
)
pytestmark = pytest.mark.parametrize("module", [_kernels, reference], ids=["kernels", "reference"])


def floats(module, x, steps):
    out = np.empty(x.shape, F32)
    module.run_job(ConvertJob(x, steps, CastFloat(FP32), out))
    return out[0, 0]


def quantized(module, x, steps, rule):
    codes, scale = np.empty(x.shape, np.int8), np.empty((1, 1), F32)
    module.run_job(ConvertJob(x, steps, RULES[rule].store(Quantize(INT8))._replace(scales=scale), codes))
    return codes[0, 0].tolist(), f"{scale.view(np.uint32).item():08X}"


@pytest.mark.parametrize(
    ("rule", "codes", "scale"),
    [
        ("A", [127, 64, 124], "3D912245"),
        ("B", [127, 64, 123], "3D912244"),
        ("C", [127, 64, 123], "3D912245"),
        ("D", [127, 63, 123], "3D912245"),
    ],
)
def test_the_row_rules_differ(module, rule, codes, scale):
    assert quantized(module, F32([[[9, 4.5, 8.75]]]), (), rule) == (codes, scale)


@pytest.mark.parametrize(
    ("activation", "v", "codes", "scale"),
    [
        (SwiGlu(), "418FFB74 400C1A51", [127, 15], "3E111DAF"),
        (SwiGlu(Halves.RIGHT), "417DAB67 3B83DD73", [127, 0], "3DFFAABC"),
        (SwiGlu(Halves.INTERLEAVED, 7, 1.702, 1), "C05FFF9E C139D2BF", [-38, -127], "3DBB4952"),
        (SwiGlu(Halves.LEFT, 7, 1.702, 1), "41A7FFB6 3F266828", [127, 4], "3E29525B"),
        (SwiGlu(limit=7, limits_silu=True), "41600000 3FF52E0E", [127, 17], "3DE1C387"),
    ],
    ids=["mode 0", "mode 0, right", "mode 1", "mode 2", "mode 3"],
)
def test_the_variants_of_swiglu(module, activation, v, codes, scale):
    a, steps = activation.of(F32([[[9, -1.5, 2, -8]]]))
    assert_same_bits(floats(module, a, steps), from_hex(v))
    assert quantized(module, a, steps, "B") == (codes, scale)


def test_steps_before_swiglu_follow_their_columns(module):
    sums, scales = np.array([[[3, -3, 4, -2]]], np.int32), F32([3, 0.5, 0.5, 4])
    a, steps = SwiGlu(Halves.INTERLEAVED, 7, 1.702, 1).of(sums, (Step("scale", Op.MULTIPLY, scales),))
    assert_same_bits(floats(module, a, steps), from_hex("C05FFF9E C139D2BF"))


@pytest.mark.parametrize(
    ("values", "rule", "codes"),
    [
        ([0x0400, 0x8380], BLOCK_RULE, [0x78, 0xF0]),
        ([0x0400, 0x8380], MxRule(ScaleRule.FLOOR), [0x00, 0x80]),
        ([0x0040, 0x8020], BLOCK_RULE, [0x00, 0x80]),
        ([0x0040, 0x8020], MxRule(ScaleRule.FLOOR, flush_below=0), [0x38, 0xB0]),
    ],
)
def test_which_blocks_are_flushed(module, values, rule, codes):
    x, out, scales = (
        np.array([[values]], np.uint16).view(BFLOAT16),
        np.empty((1, 1, 2), np.uint8),
        np.ones((1, 1, 2), np.uint8),
    )
    module.run_job(ConvertJob(x, (), MxQuantize(E4M3, rule, scales), out))
    assert (out.ravel().tolist(), scales.ravel().tolist()) == (codes, [0, 0])

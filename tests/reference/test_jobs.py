"""Whole jobs with results worked out by hand, and what an observer is told about them."""

import ml_dtypes
import numpy as np
import pytest
from support.kernel_data import random_codes
from support.kernel_jobs import SUMS, label, matmul_job, random_steps, with_store
from support.kernel_memory import LAYOUTS, lay_out

from quantemu import reference
from quantemu.formats import BF16, E2M1, E4M3, ELEMENTS, FP16, FP32, INT4, INT8
from quantemu.jobs import (
    GELU,
    BlockSum,
    CastFloat,
    ConvertJob,
    CubeSum,
    ExtremesJob,
    IntegerSum,
    MatmulJob,
    MxJob,
    MxQuantize,
    MxRule,
    OffsetSum,
    Op,
    Operand,
    Quantize,
    ScaleRule,
    SplitSum,
    Step,
    StoreInt32,
)
from quantemu.reference.operands import read_codes
from quantemu.reference.run import encode, evaluate
from quantemu.reference.trace import Window

CUT_SCALE = 0.2998046875  # 0.3 with ten fraction bits
DEQF16 = CastFloat(FP16, nan_to_zero=True, saturate=True)


def f32(*values):
    return np.array(values, np.float32)


def times(value, factor=None):
    return Step("scale", Op.MULTIPLY, f32(value), None if factor is None else f32(factor))


def plus(value):
    return Step("bias", Op.ADD, f32(value))


def operand(dtype, k, elements):
    """Return one line, which is zero but for `elements`, a dict by position."""
    values = np.zeros(k, ELEMENTS[dtype].array_type)
    values[list(elements)] = list(elements.values())
    return Operand(values.view(np.uint8), dtype, 8, np.zeros(1, np.int64), True, k, 1)


def one_output(a, b, rule, steps, store):
    out = np.zeros((1, 1, 1), np.int32 if isinstance(store, StoreInt32) else np.uint16)
    reference.matmul(MatmulJob(a, b, 1, 1, len(a.data), rule, steps, store, out))
    return out.item()


@pytest.mark.parametrize(
    ("acc", "steps", "store", "expected"),
    [
        (1000, (times(CUT_SCALE),), DEQF16, 0x5CAF),
        (81413, (times(CUT_SCALE),), DEQF16, 0x75F6),
        (300000, (times(CUT_SCALE),), DEQF16, 0x7BFF),
        (13, (times(0.3),), CastFloat(BF16), 0x407A),
        (2575, (times(0.3), times(0.1)), CastFloat(BF16), 0x429B),
        (2575, (times(0.3, factor=0.1),), CastFloat(BF16), 0x429A),
    ],
)
def test_integer_epilogues(acc, steps, store, expected):
    one = operand(INT8, 1, {0: 1})
    assert one_output(one, one, IntegerSum(np.array([acc - 1], np.int32)), steps, store) == expected


@pytest.mark.parametrize(
    ("bias", "shift", "expected"),
    [(2**31 - 1, 0, 2**31 - 1), (-16389, 1, -3), (2**20, 2, 32767), (-(2**20), 2, -32768)],
)
def test_integer_clamps(bias, shift, expected):
    line = operand(INT8, 1, {0: -128})
    rule = IntegerSum(np.array([bias], np.int32), np.array([shift], np.int32))
    assert one_output(line, line, rule, (), StoreInt32()) == expected


def test_split_sum_adds_its_groups_in_float16():
    a, b = operand(INT8, 512, {0: 100, 256: -105}), operand(INT4, 512, {0: 7, 256: 5})
    assert one_output(a, b, SplitSum(256, f32(CUT_SCALE), None, True), (plus(28.78125),), CastFloat(FP16)) == 0x5290


@pytest.mark.parametrize(("start", "steps", "expected"), [(1.0, (), 0x0000), (-0.0, (plus(1),), 0x3F80)])
def test_block_sum_with_the_bias_first_or_last(start, steps, expected):
    a, b = operand(INT8, 256, {0: 1, 128: 1}), operand(INT8, 256, {0: 1, 128: -1})
    assert (
        one_output(a, b, BlockSum("truncating", f32(start), f32(4096), f32(4096)), steps, CastFloat(BF16)) == expected
    )


def test_offset_sum():
    rule = OffsetSum(f32(0.3), np.array([0x3C66], np.uint16).view(np.float16).astype(np.float32))
    assert one_output(operand(INT4, 256, {0: 5}), operand(INT4, 256, {0: 1}), rule, (), CastFloat(BF16)) == 0xBE19


@pytest.mark.parametrize(
    ("weight", "scale", "expected"), [(3, 0x3F9B, 0x4060), (4, 0x42E8, 0x43E0), (4, 0x42E9, 0x7FC0)]
)
def test_scaled_weights_are_rounded_twice_and_do_not_saturate(weight, scale, expected):
    rule = CubeSum("truncating", weight_scales=np.array([scale], np.uint16).view(ml_dtypes.bfloat16))
    assert one_output(operand(E4M3, 32, {0: 1}), operand(E2M1, 32, {0: weight}), rule, (), CastFloat(BF16)) == expected


def test_weights_divided_by_64():
    rule = CubeSum("truncating", f32(0.5), b_exponent=-6)
    assert (
        one_output(operand(E4M3, 32, {0: 2}), operand(E2M1, 32, {0: 4}), rule, (times(64),), CastFloat(FP16)) == 0x5100
    )


def test_experts_with_gelu_and_mx():
    weights = np.zeros((64, 32), np.uint8)
    weights[:4] = np.array([0x38, 0xB8, 0x44, 0x30])[:, None]
    a = Operand(np.full(96, 0x38, np.uint8), E4M3, 8, np.zeros(2, np.int64), True, 32, 1)
    scales = np.array([0x7A], np.uint8), np.array([0x7F, 0x80], np.uint8).reshape(2, 1, 1, 1)
    store = MxQuantize(E4M3, MxRule(ScaleRule.FLOOR), np.full((1, 3, 2), 9, np.uint8))
    out = np.full((1, 3, 64), 9, np.uint8)
    rule = CubeSum("truncating", None, *scales)
    reference.matmul(
        MatmulJob(a, a._replace(data=weights.ravel()), 3, 64, 32, rule, (GELU,), store, out, np.array([1, 2]))
    )
    assert out[0].tolist() == [[0x6D, 0xDA, 0x7C, 0x63] + [0] * 60, [0x70, 0xC4, 0x7C, 0x65] + [0] * 60, [9] * 64]
    assert store.scales[0].tolist() == [[0x78, 0], [0x79, 0], [9, 9]]


def test_a_position_in_fractal_nz():
    data = (np.arange(2048) == 1569).astype(np.uint8)
    weight = Operand(data, INT8, 8, np.zeros(1, np.int64), False, 32, 1, 32, 1024)
    assert np.argwhere(read_codes(weight, 0, np.arange(40), 20)).tolist() == [[33, 17]]


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "repeated"])
@pytest.mark.parametrize("k_is_inner", [True, False])
@pytest.mark.parametrize(("dtype", "bits"), [(INT8, 8), (INT4, 8), (INT4, 4)])
def test_every_layout_reads_back(rng, layout, k_is_inner, dtype, bits):
    codes = random_codes(rng, dtype, (2, 67, 71))
    stored = lay_out(rng, codes, dtype, layout, k_is_inner, bits)
    np.testing.assert_array_equal([read_codes(stored, problem, np.arange(67), 71) for problem in range(2)], codes)


@pytest.mark.parametrize("name", SUMS, ids=label)
def test_any_window_gives_the_jobs_own_bits_and_reports_them(rng, name):
    job = with_store(rng, matmul_job(rng, name, (2, 66, 131, 40)), CastFloat(FP32), random_steps(rng, (2, 66, 131), 2))
    reference.matmul(job)
    window, seen = Window(1, np.array([65, 3]), np.array([130, 0, 64])), []
    observe = lambda name, values, index: seen.append((name, values))  # noqa: E731
    encode(evaluate(job, window, observe), job.store, window, observe)
    assert {values.shape for _, values in seen} == {(2, 3)}
    assert seen[-1][0] == "code"
    np.testing.assert_array_equal(seen[-1][1], job.out[1][np.ix_(window.rows, window.columns)])


def test_convert_with_tiled_steps():
    out = np.zeros((1, 3, 65), np.int8)
    step = Step("scale", Op.DIVIDE, f32([1, 2], [3, 4]), tile=(2, 64))
    reference.convert(ConvertJob(np.full((1, 3, 65), 12, np.float16), (step,), Quantize(INT8), out))
    assert out[0, :, 63:].tolist() == [[12, 6], [12, 6], [4, 3]]


def test_extremes_rank_zeros_and_keep_nan():
    highest, lowest = out = np.empty((2, 1, 3, 1), np.float32)
    reference.extremes(ExtremesJob(f32([[0.0, -0.0], [-3, -2], [np.inf, -np.nan]]), (), (1, 2), out))
    assert highest.tobytes() == f32(0.0, -2, np.nan).tobytes()
    assert lowest.tobytes() == f32(-0.0, -3, np.nan).tobytes()


def test_mx_scales_are_paired_and_nibbles_follow_the_last_axis():
    x = np.repeat(f32([4, -48], [8, 64], [16, 128]), [32, 32, 1], axis=0)[None]
    out, scales = np.zeros(65, np.uint8), np.full((1, 2, 2, 2), 9, np.uint8)
    reference.mx_quantize(MxJob(x, 32, MxRule(ScaleRule.FLOOR), Quantize(E2M1), out, scales))
    assert scales.tolist() == [[[[127, 128], [130, 131]], [[129, 0], [132, 0]]]]
    assert out.tolist() == [0xF6] * 32 + [0x66] * 33

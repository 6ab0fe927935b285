"""The kernels behind the quantizers: convert, extremes and MX."""

import ml_dtypes
import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_data import ODD_FLOATS, floats, sprinkle
from support.kernel_jobs import (
    FLOAT_TYPES,
    MX_DTYPES,
    PLAIN_OPS,
    STEP_FORMS,
    convert_job,
    extremes_job,
    inputs,
    label,
    mx_job,
    mx_rules,
    mx_store,
    random_steps,
    step,
)
from support.kernel_memory import ceil_div, choose, guarded, scattered

from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, HIF8, INT4, INT8, UINT8
from quantemu.jobs import ROUND_TO, CastFloat, Op, Quantize, Rounding, RowQuantize, Step

every_input = pytest.mark.parametrize("array_type", FLOAT_TYPES, ids=label)
every_view = pytest.mark.parametrize("view", ["dense", "transposed", "reversed", "spaced", "unaligned"])
every_rule = pytest.mark.parametrize(
    ("dtype", "rule"), [(dtype, rule) for dtype in MX_DTYPES for rule in mx_rules(dtype)], ids=label
)


@every_input
@every_view
def test_convert_shapes_and_views(rng, array_type, view):
    for shape in [(1, 1, 1), (3, 5, 7), (1, 2, 16), (2, 3, 63), (1, 300, 2), (1, 1, 70002), (2, 150, 258)]:
        stores = [CastFloat(FP32), CastFloat(BF16), Quantize(INT8), Quantize(E4M3)]
        for store in [choose(rng, stores)] + [Quantize(INT4)] * (shape[2] % 2 == 0):
            steps = random_steps(rng, shape, rng.integers(4))
            assert_matches_reference(convert_job(rng, inputs(rng, shape, array_type, view), steps, store))


@pytest.mark.parametrize("op", PLAIN_OPS, ids=label)
@pytest.mark.parametrize("form", STEP_FORMS, ids=label)
def test_step_forms(rng, op, form):
    for shape in [(2, 131, 70), (1, 4, 4300)]:
        x, steps = inputs(rng, shape, np.float32, odd=0.1), (step(rng, shape, op, form, odd=0.1),)
        assert_matches_reference(convert_job(rng, x, steps, CastFloat(FP32)))
        assert_matches_reference(extremes_job(x, steps, (1, 64)))


@every_view
@pytest.mark.parametrize("dtype", [INT8, UINT8, INT4, E4M3, E5M2, HIF8, E8M0, E2M1, E1M2], ids=label)
def test_codes_as_input(rng, view, dtype):
    for shape in [(1, 1, 1), (2, 70, 130), (1, 3, 2100)]:
        x = scattered(rng, rng.integers(0, 256, shape, np.uint8), view)
        job = convert_job(rng, x, (step(rng, shape, Op.MULTIPLY, (1, 32)),), CastFloat(FP32, keep_nan=True))
        assert_matches_reference(job._replace(dtype=dtype))


@pytest.mark.parametrize("tile", [(1, 32), (2, 16), (32, 1), (3, 7), (1, 100)], ids=str)
def test_steps_with_narrow_tiles(rng, tile):
    for shape in [(2, 35, 70), (1, 3, 2150)]:
        x, steps = inputs(rng, shape, np.float32), (step(rng, shape, Op.MULTIPLY, tile),)
        assert_matches_reference(convert_job(rng, x, steps, CastFloat(FP32)))


def row_store(rng, shape, cast):
    scale, multiplier = (random_steps(rng, (1, 1, 1), 2) for _ in range(2))
    inverted = (*multiplier, Step("1", Op.DIVIDE_INTO, np.ones(1, np.float32)))
    rounding = choose(rng, [(), (ROUND_TO[FP16],), (ROUND_TO[BF16],)])
    return RowQuantize(cast, guarded(shape[:2], np.float32), scale, choose(rng, [None, inverted]), rounding)


@every_input
@every_view
def test_rows_and_blocks_that_find_their_own_scales(rng, array_type, view):
    for shape in [(1, 1, 2), (3, 5, 70), (2, 19, 64), (1, 9, 9000), (1, 2, 70002)]:
        x, steps = inputs(rng, shape, array_type, view, odd=0.2 / shape[2]), random_steps(rng, shape, rng.integers(3))
        cast = choose(rng, [Quantize(INT8), Quantize(E4M3, saturate=False), Quantize(E2M1, Rounding.UP)])
        assert_matches_reference(convert_job(rng, x, steps, row_store(rng, shape, cast)))
        assert_matches_reference(convert_job(rng, x, steps, mx_store(shape, choose(rng, MX_DTYPES))))


@pytest.mark.parametrize("counts", [[0], [3, 0, 17, 1], [1] * 40, [0, 150, 0]], ids=str)
def test_problems_that_share_out_rows(rng, counts):
    shape = (1, sum(counts) + 2, 130)
    x, steps = inputs(rng, shape, np.float16, odd=0.001), random_steps(rng, (len(counts), *shape[1:]), 3)
    for store in (CastFloat(BF16), mx_store(shape), row_store(rng, shape, Quantize(INT8))):
        assert_matches_reference(convert_job(rng, x, steps, store)._replace(row_ends=np.cumsum(counts)))


@pytest.mark.parametrize("array_type", [*FLOAT_TYPES, np.int32], ids=label)
@every_view
def test_gates_have_inputs_and_steps_of_their_own(rng, array_type, view):
    for shape in [(1, 1, 1), (2, 19, 131)]:
        if array_type is np.int32:
            a, b = (scattered(rng, rng.integers(-(2**31), 2**31, shape, np.int32), view) for _ in range(2))
        else:
            a, b = (inputs(rng, shape, array_type, view) for _ in range(2))
        gates = Step("b", Op.GATE, b, steps=random_steps(rng, shape, 3)), Step("a", Op.GATE, a)
        steps = (*random_steps(rng, shape, 1), *gates, *random_steps(rng, shape, 1))
        assert_matches_reference(convert_job(rng, a, steps, CastFloat(FP32)))


@every_input
def test_broadcast_inputs(rng, array_type):
    for small in [(1, 1, 1), (1, 64, 1), (2, 1, 70)]:
        x = np.broadcast_to(inputs(rng, small, array_type, odd=0), (2, 64, 70))
        assert_matches_reference(convert_job(rng, x, (), Quantize(INT8)))
        assert_matches_reference(extremes_job(x, (), (1, 70)))
        assert_matches_reference(mx_job(rng, x, 32, mx_rules(E4M3)[0], Quantize(E4M3)))


@every_input
@every_view
def test_extremes_shapes_and_views(rng, array_type, view):
    for shape in [(1, 1, 1), (3, 5, 7), (2, 3, 65), (1, 300, 2), (1, 2, 70001), (2, 140, 258)]:
        x = inputs(rng, shape, array_type, view, odd=0.002)
        for tile in [(1, shape[2]), shape[1:], (1, 64), (128, 128), (64, 192), (512, 256)]:
            assert_matches_reference(extremes_job(x, random_steps(rng, shape, rng.integers(2)), tile))


@every_input
@pytest.mark.parametrize("background", [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf])
@pytest.mark.parametrize("n", [3, 16, 37])
def test_extremes_find_one_odd_value_in_any_place(array_type, background, n):
    x = np.where(np.eye(n, dtype=bool), ODD_FLOATS[:, None, None], np.float32(background))
    with np.errstate(all="ignore"):
        assert_matches_reference(extremes_job(x.astype(array_type), (), (1, n)))


@every_input
@every_view
@pytest.mark.parametrize("dtype", [E4M3, E2M1], ids=label)
def test_mx_shapes_and_views(rng, array_type, view, dtype):
    shapes = [(1, 2, 1), (3, 30, 1), (2, 96, 1), (5, 130, 1), (1, 40002, 1), (130, 512, 1)]
    shapes += [(2, 1, 2), (1, 33, 6), (3, 95, 18), (1, 64, 64), (1, 1100, 66), (1, 70, 1030)]
    shapes += [(3, 1, 1), (2, 33, 1), (2, 65, 3), (1, 31, 17)] if dtype is E4M3 else []
    for shape in shapes:
        x = inputs(rng, shape, array_type, view, odd=0.001)
        block = choose(rng, [32, 32, 32, 64, 96, 1024])
        assert_matches_reference(mx_job(rng, x, block, choose(rng, mx_rules(dtype)), Quantize(dtype)))


@every_rule
@every_input
def test_mx_over_every_exponent(rng, dtype, rule, array_type):
    sizes = 2.0 ** (np.arange(-26, 16) if array_type is np.float16 else np.arange(-150, 128))
    with np.errstate(all="ignore"):
        values = sprinkle(rng, floats(rng, (len(sizes), 64), sizes[:, None]), [0.0, -0.0], 0.05)
        values = np.concatenate([values, floats(rng, (40, 64), odd=0.03), np.repeat(ODD_FLOATS[:, None], 64, 1)])
        values = values.astype(array_type)
    for rounding in (Rounding.NEAREST_EVEN, Rounding.NEAREST_AWAY, Rounding.DOWN):
        for x in (values[:, :, None], np.ascontiguousarray(values.T[None])):
            assert_matches_reference(mx_job(rng, x, 32, rule, Quantize(dtype, rounding)))


@every_rule
def test_mx_scale_of_every_amax(rng, dtype, rule):
    patterns = np.arange(2**15, dtype=np.uint16)
    tails = rng.choice(np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32), 2**15)
    wide = (patterns.astype(np.uint32) << 16 | tails).view(np.float32)
    for amax in (patterns.view(np.float16), patterns.view(ml_dtypes.bfloat16), wide):
        assert_matches_reference(mx_job(rng, amax.reshape(32, 1, -1), 32, rule, Quantize(dtype)))


@pytest.mark.parametrize("dtype", MX_DTYPES, ids=label)
@pytest.mark.parametrize("array_type", FLOAT_TYPES[:2], ids=label)
def test_mx_code_of_every_16_bit_value(rng, dtype, array_type):
    values = np.arange(2**16, dtype=np.uint16).view(array_type)
    with np.errstate(invalid="ignore"):
        values = values[np.abs(values.astype(np.float32)) <= 8]
    x = np.insert(np.resize(values, (ceil_div(len(values), 31), 31)), 5, 8, axis=1)
    for rounding in (Rounding.NEAREST_EVEN, Rounding.NEAREST_AWAY, Rounding.DOWN):
        assert_matches_reference(mx_job(rng, x[:, :, None], 32, mx_rules(dtype)[0], Quantize(dtype, rounding)))

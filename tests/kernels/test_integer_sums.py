"""The sums of integer products, at the edges of their ranges."""

import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_data import floats, random_codes, sprinkle
from support.kernel_jobs import (
    block_sum,
    chain_sum,
    integer_sum,
    job_from_codes,
    label,
    offset_sum,
    side_input,
    split_sum,
    step,
    with_store,
)
from support.kernel_memory import LAYOUTS, choose

from quantemu import _kernels
from quantemu.formats import FP32, INT4, INT8
from quantemu.jobs import CastFloat, IntegerSum, Op, SplitSum

INT32 = np.iinfo(np.int32)
EXTREMES = {INT8: [0x80, 0x7F, 0xFF, 0x00], INT4: [0x8, 0x7, 0xF, 0x0]}


def constant_lines(dtype, lines, k):
    """Each line repeats one of the dtype's extreme codes."""
    return np.repeat(np.resize(np.array(EXTREMES[dtype], np.uint8), (1, lines, 1)), k, axis=2)


def random_and_extreme_job(rng, dtypes, m, n, k, **layouts):
    """Two plain integer products: one of random codes, and one of extreme ones."""
    a, b = random_codes(rng, dtypes[0], (2, m, k)), random_codes(rng, dtypes[1], (2, n, k))
    a[1], b[1] = constant_lines(dtypes[0], m, k), constant_lines(dtypes[1], n, k)
    return job_from_codes(rng, a, b, dtypes, IntegerSum(), **layouts)


def random_job(rng, dtypes, shape, rule):
    """Random codes, but for a few lines of extreme ones."""
    p, m, n, k = shape
    a, b = random_codes(rng, dtypes[0], (p, m, k)), random_codes(rng, dtypes[1], (p, n, k))
    a[:, :4], b[:, :4] = constant_lines(dtypes[0], 4, k), constant_lines(dtypes[1], 4, k)
    return job_from_codes(rng, a, b, dtypes, rule)


@pytest.mark.parametrize("m", [1, 4, 20])
@pytest.mark.parametrize("layout", [("dense", True), ("dense", False), ("nz32", True), ("nz32", False)], ids=label)
def test_minus_128_squared_does_not_saturate(rng, m, layout):
    a, b = constant_lines(INT8, m, 1024), constant_lines(INT8, 70, 1024)
    job = job_from_codes(rng, a, b, (INT8, INT8), IntegerSum(), b_layout=layout)
    assert_matches_reference(job)
    assert job.out[0, 0, 0] == 128 * 128 * 1024


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("total", [127, 128, 129, 255, 257])
def test_rows_at_the_bounds_of_16_bit_runs(rng, sign, total):
    """In every 16 values of a row, those that share a 16-bit lane of `maddubs` add up to the total."""
    shares = rng.multinomial(total, rng.dirichlet(np.full(8, 0.5), (30, 19, 2))).reshape(30, 19, 2, 4, 2)
    a = (sign * shares.swapaxes(2, 3)).clip(-128, 127).astype(np.int8).reshape(1, 30, -1)[..., :300]
    b = np.concatenate([constant_lines(INT8, 4, 300), random_codes(rng, INT8, (1, 66, 300))], axis=1)
    assert_matches_reference(job_from_codes(rng, a.view(np.uint8), b, (INT8, INT8), IntegerSum()))


@pytest.mark.parametrize(("m", "n", "k"), [(13, 17, 31), (50, 130, 257), (61, 64, 1000)])
def test_rows_with_heavy_tails(rng, m, n, k):
    a = (rng.standard_t(2, (1, m, k)) * rng.uniform(1, 40, (m, 1))).clip(-128, 127).astype(np.int8).view(np.uint8)
    b = random_codes(rng, INT8, (1, n, k))
    assert_matches_reference(job_from_codes(rng, a, b, (INT8, INT8), integer_sum(rng, (1, m, n, k))))


# Weights that the GEMV kernels read in place: the dtype, the layout and the bits of an element.
IN_PLACE = [(INT8, "dense", 8), (INT8, "padded", 8), (INT8, "nz32", 8)]
IN_PLACE += [(INT4, "dense", 8), (INT4, "carrier", 4), (INT4, "padded", 4), (INT4, "nz64", 4)]


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *[(m, 67, 576) for m in (1, 2, 3, 4, 5, 6, 7, 13, 32, 33)],
        *[(1, 1, 64), (2, 3, 320), (3, 31, 96), (2, 97, 32), (8, 200, 2112), (1, 6, 25152), (5, 4230, 128)],
        *[(2, 1024, 192), (7, 4096, 64)],
    ],
)
@pytest.mark.parametrize("k_is_inner", [True, False])
@pytest.mark.parametrize("weights", IN_PLACE, ids=label)
def test_few_rows_times_weights_that_are_not_packed(rng, weights, k_is_inner, m, n, k):
    dtype, layout, bits = weights
    dtypes = choose(rng, [dtype, dtype, INT8, INT4]), dtype
    assert_matches_reference(random_and_extreme_job(rng, dtypes, m, n, k, b_layout=(layout, k_is_inner, bits)))


@pytest.mark.parametrize(("m", "group", "k"), [(1, 4160, 4160), (4, 256, 576), (15, 64, 192), (40, 128, 1100)])
@pytest.mark.parametrize("k_is_inner", [True, False])
@pytest.mark.parametrize("weights", IN_PLACE[3:], ids=label)
def test_a_split_sum_finds_its_correction(rng, weights, k_is_inner, m, group, k):
    shape = p, m, n, k = 2, m, 330, k
    a, b = random_codes(rng, INT8, (p, m, k)), random_codes(rng, INT4, (p, n, k))
    a[1], b[1, :4] = constant_lines(INT8, m, k), constant_lines(INT4, 4, k)
    odd = choose(rng, [0, 0.05])
    rule = split_sum(rng, shape, group, 0.01, odd)._replace(correction=side_input(rng, floats(rng, (p, 1, n), odd=odd)))
    b_layout = weights[1], k_is_inner, weights[2]
    assert_matches_reference(job_from_codes(rng, a, b, (INT8, INT4), rule, b_layout=b_layout))


@pytest.mark.parametrize("a_dtype", [INT8, INT4], ids=label)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_streamed_panel_gets_its_own_bias_shifts_and_steps(rng, layout, a_dtype):
    shape = p, m, n, k = 3, 2, 450, 160
    a, b = random_codes(rng, a_dtype, (p, m, k)), random_codes(rng, INT8, (p, n, k))
    rule = integer_sum(rng, shape)._replace(shifts=np.arange(n, dtype=np.int32) % 7)
    job = job_from_codes(rng, a, b, (a_dtype, INT8), rule, b_layout=(layout, False))
    assert_matches_reference(with_store(rng, job, CastFloat(FP32), (step(rng, (p, m, n), Op.MULTIPLY, "element"),)))


@pytest.mark.parametrize("k", [65536, 131072])
def test_a_long_row_times_streamed_weights(rng, k):
    a, b = constant_lines(INT8, 1, k), constant_lines(INT8, 64, k)
    job = job_from_codes(rng, a, b, (INT8, INT8), IntegerSum(), b_layout=("nz32", False))
    assert_matches_reference(job)
    assert job.out[0, 0, 0] == min(128 * 128 * k, INT32.max)


@pytest.mark.parametrize("dtypes", [(INT8, INT8), (INT4, INT4), (INT8, INT4)], ids=label)
def test_every_pair_of_codes(rng, dtypes):
    a, b = (np.arange(256 if dtype is INT8 else 16, dtype=np.uint8)[None, :, None].repeat(4, 2) for dtype in dtypes)
    assert_matches_reference(job_from_codes(rng, a, b, dtypes, IntegerSum()))


@pytest.mark.parametrize("m", range(1, 12))
@pytest.mark.parametrize("k", [5, 32, 96, 512, 545])
def test_int4_in_tiles_of_every_height(rng, m, k):
    assert_matches_reference(random_and_extreme_job(rng, (INT4, INT4), m, 70, k))


@pytest.mark.parametrize("k", [65535, 66000, 131071, 131072, 133000, 270001])
def test_a_long_sum_is_clamped_once(rng, k):
    a, b = constant_lines(INT8, 3, k), constant_lines(INT8, 6, k)
    b[0, 4, k // 2 :] = 0x7F  # passes the limit of int32 on the way, if k is large, and comes back
    bias = np.array([-5, 5, 0, INT32.max, 0, INT32.max], np.int32)
    assert_matches_reference(job_from_codes(rng, a, b, (INT8, INT8), IntegerSum(bias)))
    job = job_from_codes(rng, a, b, (INT8, INT8), IntegerSum())
    assert_matches_reference(job)
    assert job.out[0, 0, 0] == min(128 * 128 * k, INT32.max)


@pytest.mark.parametrize("dtype", [INT8, INT4], ids=label)
def test_a_bias_saturates_and_large_sums_round_to_float32(rng, dtype):
    bias = rng.integers(INT32.min, INT32.max, (2, 1, 70), dtype=np.int32)
    bias = sprinkle(rng, bias, [INT32.min, INT32.min + 99, INT32.max - 99, INT32.max, 2**24], 0.5)
    job = random_job(rng, (dtype, dtype), (2, 9, 70, 200), IntegerSum(bias))
    assert_matches_reference(job)
    assert_matches_reference(with_store(rng, job, CastFloat(FP32)))


@pytest.mark.parametrize("bias", [None, np.array([INT32.max, -70000, 3], np.int32).repeat(23)], ids=["plain", "bias"])
def test_shifts(rng, bias):
    job = random_job(rng, (INT8, INT8), (1, 9, 69, 700), IntegerSum(bias, np.arange(69, dtype=np.int32) % 17))
    assert_matches_reference(with_store(rng, job, CastFloat(FP32)))


@pytest.mark.parametrize("start", [None, 0.0, -0.0])
@pytest.mark.parametrize("odd", [0, 0.1])
@pytest.mark.parametrize("dtype", [INT8, INT4], ids=label)
def test_block_sum(rng, dtype, start, odd):
    shape = (2, 12, 260, 300)
    rule = block_sum(rng, shape, odd=odd)
    assert_matches_reference(random_job(rng, (dtype, dtype), shape, rule if start is None else started(rule, start)))


def started(rule, start):
    return rule._replace(start=np.full((1, 1, 1), start, np.float32))


@pytest.mark.parametrize("saturate", [True, False])
@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize(("size", "odd"), [(0.05, 0), (60, 0), (1e-8, 0), (1, 0.2)])
@pytest.mark.parametrize(("group", "k"), [(256, 256), (256, 1280), (256, 600), (1500, 1500)])
def test_split_sum(rng, group, k, size, odd, shifted, saturate):
    shape = (1, 9, 40, k)
    assert_matches_reference(
        random_job(rng, (INT8, INT4), shape, split_sum(rng, shape, group, size, odd, shifted, saturate))
    )


@pytest.mark.parametrize("group", [2, 30, 32, 64, 96, 128, 256, 384, 512, 550])
@pytest.mark.parametrize("kind", ["split", "wide", "int4 chain", "int8 chain"])
def test_groups_of_any_length(rng, kind, group):
    for rows, size, odd in [(4, 0.05, 0), (7, 60, 0.1)]:
        shape = (2, rows, 70, choose(rng, [2 * group, 3 * group - 1, 1100]))
        rule = chain_sum(rng, shape, group, size, odd, shifted=odd > 0)
        if "chain" not in kind:
            rule = SplitSum(*rule, wide=kind == "wide", correction=choose(rng, [None, floats(rng, (2, 1, 70))]))
        assert_matches_reference(random_job(rng, (INT4 if kind == "int4 chain" else INT8, INT4), shape, rule))


def test_each_problem_has_its_own_shifts(rng):
    shifts = rng.integers(0, 9, (3, 1, 70), dtype=np.int32)
    assert_matches_reference(random_job(rng, (INT8, INT8), (3, 4, 70, 64), IntegerSum(None, shifts)))


def test_a_long_split_sum_rounds_to_float32(rng):
    shape = (1, 4, 5, 300001)
    assert_matches_reference(random_job(rng, (INT8, INT4), shape, split_sum(rng, shape, shape[3], 1e-3)))


@pytest.mark.parametrize("odd", [0, 0.1])
@pytest.mark.parametrize("k", [256, 600, 1280])
def test_offset_sum(rng, k, odd):
    shape = (1, 9, 70, k)
    assert_matches_reference(random_job(rng, (INT4, INT4), shape, offset_sum(rng, shape, odd)))


def test_an_offset_sum_of_int8_is_refused(rng):
    shape = (1, 4, 4, 256)
    with pytest.raises(ValueError, match="int4 by int4"):
        _kernels.matmul(random_job(rng, (INT8, INT4), shape, offset_sum(rng, shape, 0)))

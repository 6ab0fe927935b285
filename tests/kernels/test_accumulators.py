"""The floating-point accumulators, on data aimed at each of their shortcuts and at the borders between them."""

import ml_dtypes
import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_data import ELEMENT_KINDS, FLOAT_PAIRS, SCALE_KINDS, floats
from support.kernel_jobs import (
    ACCUMULATOR_NAMES,
    block_sum,
    element_codes,
    job_from_codes,
    label,
    mx_sum,
    side_input,
    weight_sum,
)
from support.kernel_memory import choose

from quantemu.formats import E2M1, E4M3, E5M2, ELEMENTS, HIF8, code_values
from quantemu.jobs import CubeSum

pytestmark = pytest.mark.parametrize("accumulator", ACCUMULATOR_NAMES)
every_pair = pytest.mark.parametrize("dtypes", FLOAT_PAIRS, ids=label)
main_pairs = pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E5M2), (E4M3, E2M1), (E2M1, E2M1)], ids=label)
USUAL_LAYOUTS = [("dense", True), ("dense", False), ("nz32", True), ("nz32", False)]


def check(rng, dtypes, shape, rule, kinds=("gaussian", "gaussian")):
    __tracebackhide__ = True
    p, m, n, k = shape
    a, b = element_codes(rng, dtypes[0], (p, m, k), kinds[0]), element_codes(rng, dtypes[1], (p, n, k), kinds[1])
    assert_matches_reference(job_from_codes(rng, a, b, dtypes, rule, b_layout=choose(rng, USUAL_LAYOUTS)))


@every_pair
@pytest.mark.parametrize("kind", ELEMENT_KINDS)
def test_element_kinds(rng, accumulator, dtypes, kind):
    # A single block shows every bit of its sum, which a longer running sum would hide.
    for shape, kinds in [
        ((1, 40, 70, 32), (kind, kind)),
        ((1, 13, 33, 200), (kind, kind)),
        ((1, 7, 33, 64), (kind, "gaussian")),
        ((1, 2, 70, 64), ("gaussian", kind)),
    ]:
        scaled = dtypes[0] is not HIF8 and rng.random() < 0.6
        check(rng, dtypes, shape, mx_sum(rng, shape, accumulator) if scaled else CubeSum(accumulator), kinds)


@main_pairs
@pytest.mark.parametrize("scales", SCALE_KINDS, ids=label)
def test_scale_kinds(rng, accumulator, dtypes, scales):
    for kind in ("gaussian", "zero_blocks", "sparse", "cancelling", "maximal", "special"):
        shape = (1, choose(rng, [2, 9, 18]), 35, choose(rng, [64, 150]))
        check(rng, dtypes, shape, mx_sum(rng, shape, accumulator, (scales, scales)), (kind, kind))
    shape = (1, 7, 35, 600)
    check(rng, dtypes, shape, mx_sum(rng, shape, accumulator, (scales, "usual")))
    check(rng, dtypes, shape, mx_sum(rng, shape, accumulator, ("usual", scales)))


@main_pairs
def test_every_pair_of_scale_bytes(rng, accumulator, dtypes):
    scales = np.arange(256, dtype=np.uint8).reshape(1, 256, 1, 1).repeat(2, axis=3)
    check(rng, dtypes, (1, 256, 256, 4), CubeSum(accumulator, None, scales, scales))


@main_pairs
@pytest.mark.parametrize(
    "kind", ["gaussian", *(pytest.param(k, marks=pytest.mark.slow) for k in ("maximal", "sparse"))]
)
def test_scales_on_either_side_of_every_limit(rng, accumulator, dtypes, kind):
    """All blocks of a job have the same scale, so that no extreme one sends the rest down a careful path."""
    shape = (1, 5, 17, 96)
    a, b = element_codes(rng, dtypes[0], (1, 5, 96), kind), element_codes(rng, dtypes[1], (1, 17, 96), kind)
    job = job_from_codes(rng, a, b, dtypes, mx_sum(rng, shape, accumulator))
    for total in [*range(85, 175, 3), *range(335, 400, 2)]:
        first = rng.integers(max(total - 254, 0), min(total, 254) + 1) if total % 2 else total // 2
        a_scales, b_scales = (np.full((1, 1, 1, 1), each, np.uint8) for each in (first, total - first))
        assert_matches_reference(job._replace(sum=CubeSum(accumulator, None, a_scales, b_scales)))


@main_pairs
@pytest.mark.parametrize("scales", ["usual", "overflow", "underflow", None])
@pytest.mark.parametrize(("size", "odd"), [(1, 0), (1e6, 0), (1e-38, 0), (1e-30, 0), (8e37, 0), (1, 0.7)])
def test_start_values(rng, accumulator, dtypes, scales, size, odd):
    for kind, k in [("zero_blocks", 32), ("gaussian", 70)]:
        shape = (2, 5, 40, k)
        rule = mx_sum(rng, shape, accumulator, (scales, scales)) if scales else CubeSum(accumulator)
        with np.errstate(over="ignore"):
            start = side_input(rng, floats(rng, (2, 1, 40), size, odd))
        check(rng, dtypes, shape, rule._replace(start=start), (kind, kind))


@every_pair
def test_every_pair_of_codes(rng, accumulator, dtypes):
    a, b = (np.arange(2 ** ELEMENTS[dtype].bits, dtype=np.uint8).reshape(1, -1, 1) for dtype in dtypes)
    assert_matches_reference(job_from_codes(rng, a, b, dtypes, CubeSum(accumulator)))


@pytest.mark.parametrize("dtypes", FLOAT_PAIRS[:5], ids=label)
def test_the_largest_product_sets_the_cut_even_when_it_cancels(rng, accumulator, dtypes):
    """Every pair of finite codes leads a block, twice with opposite signs, which leaves the small products bare."""
    operands = []
    for dtype, signs in zip(dtypes, ([0, 0], [0, 0x80]), strict=True):
        values = code_values(dtype)[:128]
        leads = np.flatnonzero(np.isfinite(values) & (values > 0)).astype(np.uint8)
        codes = rng.choice(leads[np.argsort(values[leads])][:40], (1, len(leads), 8))
        codes[0, :, :2] = leads[:, None] | np.array(signs, np.uint8)
        operands.append(codes)
    assert_matches_reference(job_from_codes(rng, *operands, dtypes, CubeSum(accumulator)))


@main_pairs
def test_a_running_sum_that_returns_to_zero(rng, accumulator, dtypes):
    a, b = element_codes(rng, dtypes[0], (1, 9, 32)), element_codes(rng, dtypes[1], (1, 40, 32))
    negated = b ^ (1 << ELEMENTS[dtypes[1]].bits - 1)
    for blocks in ([b, negated], [negated, b, b * 0], [b, negated, b]):
        rule = CubeSum(accumulator)
        assert_matches_reference(job_from_codes(rng, np.tile(a, len(blocks)), np.concatenate(blocks, 2), dtypes, rule))


@pytest.mark.parametrize("scales", ["usual", "any line", "underflow", "overflow"], ids=label)
def test_weights_scaled_by_a_power_of_two(rng, accumulator, scales):
    shape = (1, 9, 40, 128)
    rule = mx_sum(rng, shape, accumulator, (scales, scales))._replace(
        b_exponent=-6, start=floats(rng, (1, 1, 40), 1e-3)
    )
    check(rng, (E4M3, E2M1), shape, rule, ("outliers", "uniform"))
    check(rng, (E4M3, E2M1), shape, rule._replace(start=None), ("bands", "uniform"))


@pytest.mark.parametrize("array_type", [np.float16, ml_dtypes.bfloat16], ids=label)
class TestWeightScales:
    @pytest.mark.parametrize(("size", "odd"), [(1, 0), (40, 0), (3e-3, 0), (1, 0.1)])
    def test_sums(self, rng, accumulator, array_type, size, odd):
        shape = (1, 9, 70, 160)
        check(rng, (E4M3, E2M1), shape, weight_sum(rng, shape, accumulator, array_type, size, odd))

    def test_both_roundings_of_every_weight(self, rng, accumulator, array_type):
        scales = rng.integers(0, 2**16, (1, 4096), dtype=np.uint16).view(array_type)
        a, b = np.zeros((1, 1, 32), np.uint8), np.zeros((1, 4096, 32), np.uint8)
        a[..., 0], b[..., 0] = 0x38, np.arange(4096) % 16
        assert_matches_reference(job_from_codes(rng, a, b, (E4M3, E2M1), CubeSum(accumulator, weight_scales=scales)))


@pytest.mark.parametrize("dtypes", FLOAT_PAIRS[:5], ids=label)
@pytest.mark.parametrize(("kind", "odd"), [("gaussian", 0), ("bands", 0), ("special", 0), ("zero_blocks", 0.2)])
def test_block_sums(rng, accumulator, dtypes, kind, odd):
    shape = (1, 5, 140, 300)
    rule = block_sum(rng, shape, accumulator, odd)
    check(rng, dtypes, shape, rule._replace(start=np.full(1, -0.0, np.float32)) if odd else rule, (kind, kind))


@pytest.mark.slow
@pytest.mark.parametrize("dtypes", FLOAT_PAIRS[:6], ids=label)
@pytest.mark.parametrize("kind", ["gaussian", "outliers", "tiny_among_large", "bands"])
def test_many_blocks(rng, accumulator, dtypes, kind):
    """Rare events: on Gaussian E4M3 data, one block in several hundred has a product cut."""
    shape = (1, 256, 384, 64)
    check(rng, dtypes, shape, CubeSum(accumulator), (kind, kind))


@main_pairs
@pytest.mark.parametrize("bits", [16, 19, 23])
def test_narrower_accumulators(rng, accumulator, dtypes, bits):
    shape = (1, 7, 35, 160)
    for kind, scales, size in [
        ("outliers", "usual", 1),
        ("uniform", "underflow", 1e-38),
        ("special", "overflow", 1e37),
    ]:
        rule = mx_sum(rng, shape, accumulator, (scales, scales))
        check(
            rng, dtypes, shape, rule._replace(start=floats(rng, (1, 1, 35), size), accumulator_bits=bits), (kind, kind)
        )
    check(rng, dtypes, shape, block_sum(rng, shape, accumulator)._replace(accumulator_bits=bits))


@main_pairs
@pytest.mark.parametrize("k", [1, 32, 33, 160, 192])
def test_nan_in_the_last_scale_slot_spoils_its_row_or_column(rng, accumulator, dtypes, k):
    a, b = element_codes(rng, dtypes[0], (1, 3, k)), element_codes(rng, dtypes[1], (1, 70, k))
    a_scales, b_scales = (np.full((1, lines, -(-k // 64), 2), 127, np.uint8) for lines in (3, 70))
    a_scales[0, 1, -1, 1] = b_scales[0, 66, -1, 1] = 255
    job = job_from_codes(rng, a, b, dtypes, CubeSum(accumulator, None, a_scales, b_scales))
    assert_matches_reference(job)
    assert np.array_equal(np.isnan(job.out[0].view(np.float32)), (np.arange(3) == 1)[:, None] | (np.arange(70) == 66))

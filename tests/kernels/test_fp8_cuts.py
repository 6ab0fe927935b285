"""The truncating FP8 kernels find the cut from logarithms, and correct only the products that it may reach."""

import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_data import FLOAT_PAIRS, sprinkle
from support.kernel_jobs import element_codes, job_from_codes, label, mx_sum
from support.kernel_memory import fenced

from quantemu.formats import E2M1, E4M3, E5M2, HIF8
from quantemu.jobs import CubeSum

ONE, LARGE = 0x38, 0x78  # E4M3's 1 and 256


def signed(rng, codes):
    return (codes | rng.choice([0, 0x80], codes.shape)).astype(np.uint8)


@pytest.mark.parametrize("dtypes", FLOAT_PAIRS[:7], ids=label)
@pytest.mark.parametrize("kinds", [("heavy_tails", "gaussian"), ("outliers", "unscaled"), ("unscaled", "heavy_tails")])
def test_single_blocks_of_whole_panels(rng, dtypes, kinds):
    a, b = (element_codes(rng, d, (1, n, 32), kind) for d, n, kind in zip(dtypes, (60, 128), kinds, strict=True))
    assert_matches_reference(job_from_codes(rng, a, b, dtypes, CubeSum("truncating")))


@pytest.mark.parametrize("share", [0.001, 0.01, 0.1])
def test_few_and_many_weights_that_are_too_small_for_int16(rng, share):
    """The large products cancel, so that the small weights' show in the sum."""
    a, b = np.full((1, 7, 128), ONE), sprinkle(rng, np.zeros((1, 64, 128), int), range(1, 32), share)
    a[..., 1::32], b[..., 0::32], b[..., 1::32] = ONE | 0x80, LARGE, LARGE
    a[..., 2:32] = rng.integers(1, LARGE, (7, 30))
    job = job_from_codes(rng, a.astype(np.uint8), b.astype(np.uint8), (E4M3, E4M3), CubeSum("truncating"))
    assert_matches_reference(job)


@pytest.mark.parametrize("bits", range(16, 25))
@pytest.mark.parametrize("a_dtype", [E4M3, E5M2], ids=label)
def test_a_large_activation_that_meets_only_subnormal_weights(rng, a_dtype, bits):
    a, b = rng.integers(0, 12, (1, 4, 32)), rng.integers(0, 8, (1, 64, 32))
    a[..., 0] = LARGE + np.arange(4)
    rule = CubeSum("truncating", accumulator_bits=bits)
    assert_matches_reference(job_from_codes(rng, signed(rng, a), signed(rng, b), (a_dtype, E4M3), rule))


@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8], ids=label)
def test_each_code_alone_among_ordinary_weights(rng, dtype):
    """Each has a panel to itself, or a NaN's fallback would hide what the fast kernels make of the others."""
    a, b = element_codes(rng, dtype, (1, 3, 32)), element_codes(rng, dtype, (256, 1, 32))
    b[:, 0, 5] = np.arange(256)
    assert_matches_reference(job_from_codes(rng, a.repeat(256, 0), b, (dtype, dtype), CubeSum("truncating")))


@pytest.mark.parametrize("b_dtype", [E4M3, E2M1], ids=label)
@pytest.mark.parametrize("k", [64, 96, 320])
@pytest.mark.parametrize("k_is_inner", [True, False])
def test_weights_and_scales_as_checkpoints_store_them(rng, b_dtype, k, k_is_inner):
    """With n contiguous, one task takes several panels through k together."""
    shape = _, m, n, _ = 1, 2, 330, k
    rule = mx_sum(rng, shape, "truncating", ("usual", "uneven"))
    scales = fenced(rng, rule.b_scales) if k_is_inner else fenced(rng, rule.b_scales.swapaxes(1, 2)).swapaxes(1, 2)
    a, b = element_codes(rng, E4M3, (1, m, k), "heavy_tails"), element_codes(rng, b_dtype, (1, n, k))
    rule, layout = rule._replace(b_scales=scales), ("dense", k_is_inner)
    assert_matches_reference(job_from_codes(rng, a, b, (E4M3, b_dtype), rule, b_layout=layout))

"""Any job at all gives its reference's bytes: hypothesis combines what the other tests vary one at a time."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support.bitwise import assert_matches_reference
from support.kernel_data import ELEMENT_KINDS, FLOAT_PAIRS, floats
from support.kernel_jobs import (
    ACCUMULATOR_NAMES,
    FLOAT_TYPES,
    MX_DTYPES,
    NARROW_STORES,
    QUANTIZE_STORES,
    SUMS,
    convert_job,
    element_codes,
    extremes_job,
    grouped_job,
    inputs,
    job_from_codes,
    matmul_job,
    mx_job,
    mx_rules,
    random_steps,
    with_gelu,
    with_store,
)
from support.kernel_memory import LAYOUTS, PLAIN_LAYOUTS, choose

from quantemu.jobs import CubeSum, Quantize, Rounding

one_of = st.sampled_from
generators = st.integers(0, 2**32).map(np.random.default_rng)


def sizes(largest, unit):
    """Any size, and often a whole number of units, for which the kernels have faster ways."""
    return st.integers(1, largest) | st.integers(1, largest // unit).map(lambda count: count * unit)


@given(
    generators,
    one_of(list(SUMS)),
    st.tuples(st.integers(1, 2), st.integers(1, 30), sizes(130, 64), sizes(700, 64)),
    st.tuples(one_of(PLAIN_LAYOUTS), st.booleans()),
    st.tuples(one_of(LAYOUTS), st.booleans()),
    st.none() | one_of(NARROW_STORES),
)
def test_a_matmul(rng, name, shape, a_layout, b_layout, store):
    job = matmul_job(rng, name, shape, a_layout, b_layout)
    assert_matches_reference(with_store(rng, job, store, random_steps(rng, shape[:3], 2)) if store else job)


@given(
    generators,
    one_of(FLOAT_PAIRS),
    one_of(ACCUMULATOR_NAMES),
    st.tuples(one_of(list(ELEMENT_KINDS)), one_of(list(ELEMENT_KINDS))),
    st.lists(st.integers(66, 86) | st.integers(150, 170) | st.integers(0, 254), min_size=2, max_size=5),
    st.integers(-140, 126),
)
def test_running_sums_that_pass_between_the_fast_and_the_careful_kernel(rng, dtypes, accumulator, kinds, levels, size):
    """Each 128 of k has its own level of scales, most often near a limit of the fast kernel."""
    m, n, k = 7, 20, 128 * len(levels)
    a, b = element_codes(rng, dtypes[0], (1, m, k), kinds[0]), element_codes(rng, dtypes[1], (1, n, k), kinds[1])
    scales = np.repeat(np.array(levels, np.uint8), 4).reshape(1, 1, -1, 2)
    with np.errstate(all="ignore"):
        start = floats(rng, (1, 1, n), 2.0**size) if size % 2 else None
    assert_matches_reference(job_from_codes(rng, a, b, dtypes, CubeSum(accumulator, start, scales, scales)))


@given(
    generators,
    one_of(["mxfp8", "mxfp8 fp32", "mxfp4"]),
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    sizes(200, 32),
    one_of(MX_DTYPES),
    one_of([32, 64]),
)
def test_experts_with_gelu(rng, name, counts, k, dtype, group):
    job = grouped_job(rng, name, counts, 64, k, spare_rows=1)
    assert_matches_reference(with_gelu(rng, job, dtype, choose(rng, mx_rules(dtype)), group))


@given(
    generators,
    st.tuples(st.integers(1, 3), st.integers(1, 20), sizes(150, 32).map(lambda half: 2 * half)),
    one_of(FLOAT_TYPES),
    one_of(NARROW_STORES + QUANTIZE_STORES),
    st.integers(0, 3),
)
def test_a_conversion_and_its_extremes(rng, shape, array_type, store, step_count):
    x, steps = inputs(rng, shape, array_type), random_steps(rng, shape, step_count)
    assert_matches_reference(convert_job(rng, x, steps, store))
    assert_matches_reference(extremes_job(x, steps, choose(rng, [(1, shape[2]), (3, 64), (128, 128)])))


@given(
    generators,
    st.tuples(st.integers(1, 3), sizes(100, 16).map(lambda half: 2 * half), one_of([1, 2, 64, 70])),
    one_of(FLOAT_TYPES),
    st.builds(
        Quantize,
        one_of(MX_DTYPES),
        one_of([Rounding.NEAREST_EVEN, Rounding.NEAREST_AWAY, Rounding.DOWN]),
        st.just(True),
    ),
    one_of([32, 64, 96]),
    st.integers(-140, 126),
)
def test_an_mx_quantization(rng, shape, array_type, store, block, size):
    x = inputs(rng, shape, array_type, size=2.0**size, odd=0.002)
    assert_matches_reference(mx_job(rng, x, block, choose(rng, mx_rules(store.dtype)), store))

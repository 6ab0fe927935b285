"""Every form of step and store after a matmul."""

import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_data import ODD_FLOATS, floats
from support.kernel_jobs import (
    MX_DTYPES,
    NARROW_STORES,
    PLAIN_OPS,
    QUANTIZE_STORES,
    STEP_FORMS,
    SUMS,
    label,
    matmul_job,
    mx_rules,
    mx_store,
    random_steps,
    step,
    with_gelu,
    with_store,
)
from support.kernel_memory import scattered

from quantemu.formats import BF16, FP32
from quantemu.jobs import GELU, CastFloat, Op, Requantize, Step


def storing(rng, values, store, then=()):
    """Return a job whose store is given exactly these values (m, n), whatever its sums are."""
    job = matmul_job(rng, "int8", (1, *values.shape, 4))
    steps = (
        Step("zero", Op.MULTIPLY, np.zeros(1, np.float32)),
        Step("one", Op.ADD, np.ones(1, np.float32)),
        Step("values", Op.MULTIPLY, values),
    )
    return with_store(rng, job, store, steps + then)


def wide_floats(rng, shape):
    return floats(rng, shape, 2.0 ** rng.integers(-28, 20, shape), odd=0.2)


@pytest.mark.parametrize("op", PLAIN_OPS, ids=label)
@pytest.mark.parametrize("form", STEP_FORMS, ids=label)
def test_step_forms(rng, op, form):
    for shape in [(2, 3, 17), (2, 135, 200)]:
        job = matmul_job(rng, "int8", (*shape, 5))
        assert_matches_reference(with_store(rng, job, CastFloat(FP32), (step(rng, shape, op, form, odd=0.1),)))


@pytest.mark.parametrize("name", SUMS, ids=label)
def test_chains_of_steps_after_every_sum(rng, name):
    job = matmul_job(rng, name, (2, 9, 70, 40))
    for count in range(1, 5):
        steps = random_steps(rng, (2, 9, 70), count, odd=0.02)
        assert_matches_reference(with_store(rng, job, CastFloat(BF16 if count % 2 else FP32), steps))


@pytest.mark.parametrize("store", NARROW_STORES + QUANTIZE_STORES, ids=label)
def test_stores(rng, store):
    for shape in [(1, 2), (7, 70), (20, 130)]:
        assert_matches_reference(storing(rng, wide_floats(rng, shape), store))


@pytest.mark.parametrize("n", [1, 17, 130])
def test_requantize(rng, n):
    halves = np.resize(np.concatenate([np.arange(-600, 600, dtype=np.float32) / 2, ODD_FLOATS]), (75, n))
    offsets, signed = rng.integers(-256, 256, n, dtype=np.int32), rng.integers(0, 2, n, dtype=np.int32)
    for store in (Requantize(scattered(rng, offsets), scattered(rng, signed)), Requantize(offsets[:1], signed[:1])):
        assert_matches_reference(storing(rng, halves, store))


@pytest.mark.parametrize("group", [32, 64])
@pytest.mark.parametrize(
    ("dtype", "rule"), [(dtype, rule) for dtype in MX_DTYPES for rule in mx_rules(dtype)], ids=label
)
def test_gelu_and_mx(rng, dtype, rule, group):
    sizes = 2.0 ** np.concatenate([np.arange(-135, -105), np.arange(-4, 10), np.arange(120, 126)])
    by_row = floats(rng, (len(sizes), 192), sizes[:, None])
    negative = -np.abs(floats(rng, (8, 192))) - np.arange(4, 12, dtype=np.float32)[:, None]
    values = np.concatenate(
        [by_row, negative, floats(rng, (20, 192), odd=0.03), np.repeat(ODD_FLOATS[:, None], 192, 1)]
    )
    assert_matches_reference(storing(rng, values, mx_store((1, *values.shape), dtype, rule, group), (GELU,)))


@pytest.mark.parametrize("shape", [(1, 1, 64, 32), (1, 70, 320, 100), (2, 5, 90, 64), (3, 17, 3, 32)], ids=label)
def test_gelu_straight_after_a_sum(rng, shape):
    job = matmul_job(rng, "mxfp8", shape)
    assert_matches_reference(with_gelu(rng, job))

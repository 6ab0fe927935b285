"""Every kind of sum over odd shapes, every operand layout, batches and shared-out rows."""

import numpy as np
import pytest
from support.bitwise import assert_matches_reference
from support.kernel_jobs import SUMS, grouped_job, label, matmul_job, with_gelu
from support.kernel_memory import GUARD, LAYOUTS, PLAIN_LAYOUTS, choose, fenced, guarded

from quantemu import _kernels
from quantemu.formats import ELEMENTS

every_sum = pytest.mark.parametrize("name", SUMS, ids=label)

COLUMNS = (1, 2, 7, 15, 16, 17, 31, 33, 47, 63, 64, 65, 127, 128, 129)
DEPTHS = (1, 2, 3, 4, 5, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 511, 512, 513, 1023, 1025, 1100, 2081)


@every_sum
def test_row_counts(rng, name):
    for m in range(1, 21):
        assert_matches_reference(matmul_job(rng, name, (1, m, choose(rng, COLUMNS[:12]), choose(rng, DEPTHS[4:13]))))


@every_sum
def test_column_counts(rng, name):
    for n in COLUMNS:
        assert_matches_reference(matmul_job(rng, name, (1, choose(rng, [1, 3, 9]), n, choose(rng, DEPTHS[4:13]))))


@every_sum
def test_depths(rng, name):
    for k in DEPTHS:
        assert_matches_reference(matmul_job(rng, name, (1, choose(rng, [1, 2, 7]), choose(rng, [5, 17, 33]), k)))


@every_sum
@pytest.mark.parametrize(
    "shape", [(1, 300, 70, 70), (1, 1100, 17, 40), (1, 1, 600, 600), (1, 35, 130, 1100)], ids=label
)
def test_shapes_that_are_tiled_and_threaded(rng, name, shape):
    assert_matches_reference(matmul_job(rng, name, shape))


@pytest.mark.slow
@every_sum
def test_many_tiles_along_every_axis(rng, name):
    assert_matches_reference(matmul_job(rng, name, (1, 270, 200, 1100)))


def _widths(dtype):
    return {8, ELEMENTS[dtype].bits}


@pytest.mark.parametrize("name", ["int8", "int4", "split", "mxfp8", "e5m2", "mxfp4 fp32", "scaled weights"], ids=label)
@pytest.mark.parametrize("k_is_inner", [True, False])
class TestLayouts:
    @pytest.mark.parametrize("layout", PLAIN_LAYOUTS)
    def test_left(self, rng, name, layout, k_is_inner):
        for bits in _widths(SUMS[name][0]):
            for shape in [(2, 3, 5, 37), (1, 35, 4, 192)]:
                assert_matches_reference(matmul_job(rng, name, shape, a_layout=(layout, k_is_inner, bits)))

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_right(self, rng, name, layout, k_is_inner):
        for bits in _widths(SUMS[name][1]):
            for shape in [(2, 1, 69, 135), (1, 2, 128, 128), (1, 18, 35, 70)]:
                assert_matches_reference(matmul_job(rng, name, shape, b_layout=(layout, k_is_inner, bits)))


@every_sum
def test_batches_with_shared_operands(rng, name):
    job = matmul_job(rng, name, (6, 5, 20, 70))
    assert_matches_reference(job)
    a = job.a._replace(starts=job.a.starts[[0, 0, 0, 1, 1, 1]])
    b = job.b._replace(starts=job.b.starts[[0, 1, 2, 0, 1, 2]])
    assert_matches_reference(job._replace(a=a, b=b))


@every_sum
def test_each_problem_may_have_a_buffer_of_its_own(rng, name):
    job = grouped_job(rng, name, (1, 9, 0, 2), 130, 128, spare_rows=1)
    buffers = tuple(fenced(rng, np.roll(job.b.data, 64 * problem)) for problem in range(4))
    assert_matches_reference(job._replace(b=job.b._replace(data=buffers)))


def test_a_short_buffer_in_a_list_is_refused(rng):
    job = grouped_job(rng, "int8", (1, 1), 16, 32)
    with pytest.raises(ValueError, match="a buffer of 5 bytes"):
        _kernels.matmul(job._replace(b=job.b._replace(data=(job.b.data, job.b.data[:5]))))


@pytest.mark.parametrize("layout", ["dense", "nz32"])
@pytest.mark.parametrize("counts", [(1,) * 8, (1, 30, 2, 4, 5)], ids=label)
def test_int8_groups_with_few_rows(rng, layout, counts):
    assert_matches_reference(grouped_job(rng, "int8", counts, 200, 96, b_layout=(layout, False)))


@pytest.mark.parametrize("name", ["int8", "mxfp8"])
def test_many_small_problems(rng, name):
    assert_matches_reference(matmul_job(rng, name, (300, 2, 3, 33)))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8 fp32", "mxfp8 rounded", "mxfp4"], ids=label)
@pytest.mark.parametrize(
    ("counts", "spare_rows"),
    [
        ((0, 0, 3, 0, 17, 1, 0, 0), 0),
        ((5, 9), 4),
        ((0, 0), 3),
        ((1, 140, 2), 1),
        ((0,) * 30 + (1, 0, 2) * 8, 0),
    ],
    ids=["empty groups", "spare rows", "no rows", "uneven", "many groups"],
)
def test_problems_that_share_out_rows(rng, name, counts, spare_rows):
    job = grouped_job(rng, name, counts, 128, 96, spare_rows)
    assert_matches_reference(job)
    assert_matches_reference(with_gelu(rng, job))
    assert (job.out[0, sum(counts) :].view(np.uint8) == GUARD).all()


@every_sum
@pytest.mark.parametrize("offset", [64, 65])
def test_a_given_workspace_may_be_dirty_and_is_not_overrun(rng, name, offset):
    job = matmul_job(rng, name, (2, 19, 33, 130))
    size = _kernels.workspace_size(job.a.dtype, 2 * job.m, job.k)
    workspace = guarded((size,), np.uint8, offset=offset)
    workspace[...] = 0xFF
    assert_matches_reference(job, workspace=workspace)
    workspace[...] = GUARD
    assert (workspace.base == GUARD).all()

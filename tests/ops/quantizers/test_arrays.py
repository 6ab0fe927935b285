"""Every quantizer with every kind of array."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, WRITABLE_LAYOUTS, assert_all_same
from support.operator_calls import INVALID, assert_refused, attempt, is_unwritten, run, unwritten

import quantemu
from quantemu import aclnn, reference
from quantemu.formats import E2M1, E4M3, E8M0, FP16, FP32, INT4, INT8, INT32

X = np.random.default_rng(0).standard_normal((2, 3, 72)).astype(np.float16)
VECTOR = np.linspace(0.1, 3, 72).astype(np.float16)
ROWS = (FP32, (2, 3))

# The arguments between x and the outputs, then each output's dtype and shape.
CALLS = {
    "aclnnDynamicQuant": ((None,), [(INT32, (2, 3, 9)), ROWS]),
    "aclnnDynamicQuantV2": ((VECTOR, None, INT4), [(INT4, X.shape), ROWS, ROWS]),
    "aclnnDynamicMxQuant": ((-1, "rint", E4M3, 32, 1), [(E4M3, X.shape), (E8M0, (2, 3, 2, 2))]),
    "aclnnDynamicMxQuantV2": ((1, "rint", E2M1, 32, 2, 7.0), [(E2M1, X.shape), (E8M0, (2, 1, 72, 2))]),
    "aclnnDynamicBlockQuant": ((0.0, "rint", E4M3, 1, 64), [(E4M3, X.shape), (FP32, (2, 3, 2))]),
    "aclnnAscendQuantV3": ((VECTOR, VECTOR, True, "round", INT8, -1), [(INT8, X.shape)]),
    "aclnnQuantize": ((VECTOR, np.arange(72, dtype=np.int32), INT32, -1), [(INT32, X.shape)]),
}


@pytest.fixture(params=CALLS)
def operator(request):
    with quantemu.soc("Ascend950"):
        yield request.param


def new_outputs(operator):
    return [unwritten(*output) for output in CALLS[operator][1]]


def results(operator, x=X, lay_input=np.asarray, lay_output=np.asarray):
    middle = [lay_input(value) if isinstance(value, np.ndarray) else value for value in CALLS[operator][0]]
    outputs = [lay_output(array) for array in new_outputs(operator)]
    run(operator, lay_input(x), *middle, *outputs)
    return [array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array for array in outputs]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(operator, layout):
    assert_all_same(results(operator, lay_input=LAYOUTS[layout]), results(operator))


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
def test_output_layouts(operator, layout):
    assert_all_same(results(operator, lay_output=WRITABLE_LAYOUTS[layout]), results(operator))


def test_broadcast_and_memory_mapped_inputs(operator, tmp_path):
    repeated = np.broadcast_to(X[0, 0], X.shape)
    assert_all_same(results(operator, repeated), results(operator, repeated.copy()))
    np.save(tmp_path / "x.npy", X)
    assert_all_same(results(operator, np.load(tmp_path / "x.npy", mmap_mode="r")), results(operator))


def test_bad_buffers_are_refused_before_anything_is_written(operator):
    middle, outputs = CALLS[operator][0], new_outputs(operator)
    frozen = outputs[-1].copy()
    frozen.flags.writeable = False
    assert_refused(attempt(operator, X, *middle, *outputs[:-1], frozen), INVALID, "read-only")

    x = np.ndarray(X.shape, X.dtype, bytearray(4 * X.size))
    over_x = np.ndarray(frozen.shape, frozen.dtype, x.base)
    assert_refused(attempt(operator, x, *middle, *outputs[:-1], over_x), INVALID, "must not overlap x")
    assert not x.any()

    short = aclnn.aclCreateTensor(X.shape, FP16, tensorData=bytes(X.nbytes - 1))
    assert_refused(attempt(operator, short, *middle, *outputs), INVALID, f"has {X.nbytes - 1}")
    assert all(map(is_unwritten, outputs))


def test_outputs_must_not_overlap_each_other():
    y, scale = unwritten(INT8, X.shape), unwritten(*ROWS)
    with quantemu.soc("A2"):
        outcome = attempt("aclnnDynamicQuantV2", X, None, None, INT8, y, scale, scale)
    assert_refused(outcome, INVALID, "offsetOut must not overlap scaleOut")
    assert is_unwritten(y)


def test_a_plan_offers_its_jobs_without_writing_the_callers_outputs(operator):
    outputs = new_outputs(operator)
    _, executor, _ = getattr(aclnn, f"{operator}GetWorkspaceSize")(X, *CALLS[operator][0], *outputs)
    plan = executor.plan()
    arrays = plan.allocate()
    jobs = list(plan.jobs(arrays))
    assert all(np.shares_memory(job.x, X) for job in jobs)
    arrays[0][...] = 0
    reference.run_job(jobs[-1])
    assert_all_same(
        [r.logical(array) for r, array in zip(plan.results.values(), arrays, strict=True)], results(operator)
    )
    assert all(map(is_unwritten, outputs))


def test_the_callers_numpy_error_settings_do_not_matter():
    with quantemu.soc("A2"), np.errstate(all="raise"):
        assert not quantemu.dynamic_quant(np.zeros((2, 8), np.float16))[0].any()
        assert not quantemu.dynamic_block_quant(np.zeros((2, 8), np.float16), min_scale=1e-60)[0].any()


def test_a_result_too_large_to_allocate_is_an_error():
    with pytest.raises(MemoryError):
        quantemu.dynamic_mx_quant(np.broadcast_to(np.float16(1), (2**30, 2**30)))

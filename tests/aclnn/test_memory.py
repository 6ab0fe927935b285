"""Awkward arrays and buffers give the right result or a clear error, and inputs never change."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, WRITABLE_LAYOUTS, assert_same_bits
from support.operator_calls import INVALID, NULLPTR
from support.quant_matmul import A2, A5, BF16, F16, F32, INT4, MODES, descriptor, example, phase_one, run, status_of

from quantemu import aclnn, pack_int4, soc, to_nz

ND = aclnn.ACL_FORMAT_ND


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("mode", "chip"), dict(MODES).items())
def test_inputs_in_any_memory_layout(rng, mode, chip, layout):
    call, disguise = example(mode, rng), LAYOUTS[layout]
    changed = {name: disguise(array) for name, array in call.items() if name not in ("out", "groupSize")}
    if call["x2"].flags.f_contiguous:
        changed["x2"] = disguise(call["x2"].T).T if layout != "fortran" else call["x2"]
    before = {name: array.tobytes() for name, array in changed.items()}
    assert_same_bits(run(chip, call | changed), run(chip, call))
    assert before == {name: array.tobytes() for name, array in changed.items()}


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("mode", ["int8-requant", "pertoken-bf16", "pertoken-fp16", "int8-int32"])
@pytest.mark.parametrize("shape", [(5, 24), (5, 1, 24), (2, 2, 5, 24)])
def test_outputs_in_any_memory_layout(rng, mode, layout, shape):
    call = example(mode, rng)
    call |= {"x1": np.broadcast_to(call["x1"], (*shape[:-2], 5, 96))} if len(shape) == 4 else {}
    call["out"] = np.zeros(shape, call["out"].dtype)
    out = LAYOUTS[layout](call["out"])
    assert status_of(A2, call | {"out": out}) == 0
    assert_same_bits(out, run(A2, call))


def test_broadcast_inputs(rng):
    call = example("pertoken-fp16", rng)
    spread = {name: np.broadcast_to(call[name][:1], call[name].shape) for name in ("x1", "x2", "x1Scale", "bias")}
    assert_same_bits(run(A2, call | spread), run(A2, call | {name: a.copy() for name, a in spread.items()}))


def test_memory_mapped_files(rng, tmp_path):
    call = example("pertoken-fp16", rng)
    call["x2"].tofile(tmp_path / "x2")
    x2, out = (
        np.memmap(tmp_path / "x2", np.int8, "r", shape=(96, 24)),
        np.memmap(tmp_path / "y", F16, "w+", shape=(5, 24)),
    )
    assert status_of(A2, call | {"x2": x2, "out": out}) == 0
    assert_same_bits(np.asarray(out), run(A2, call))


def test_packed_nibbles_at_an_odd_offset_and_stride(rng):
    call = example("a4w4-static", rng)
    spread = np.full((5, 290), 7, INT4)
    spread[:, 1:289:3] = call["x1"]
    x1 = aclnn.aclCreateTensor((5, 96), aclnn.ACL_INT4, (290, 3), 1, ND, None, pack_int4(spread, np.uint8).tobytes())
    assert_same_bits(run(A2, call | {"x1": x1}), run(A2, call))


def test_a_strided_output_leaves_its_gaps_alone(rng):
    call, canvas = example("pertoken-fp16", rng), np.full((5, 50), 9, F16)
    out = aclnn.aclCreateTensor((5, 24), aclnn.ACL_FLOAT16, (50, -2), 48, ND, None, canvas)
    assert status_of(A2, call | {"out": out}) == 0
    assert_same_bits(canvas[:, 48:0:-2], run(A2, call))
    assert np.count_nonzero(canvas == 9) == 5 * 26


@pytest.mark.parametrize("name", ["x1", "x2", "x2Scale", "bias"])
def test_an_output_on_top_of_an_input_is_refused(rng, name):
    call = example("int8-requant", rng, (2, 24, 96))
    before = call[name].copy()
    out = call[name].reshape(-1).view(np.int8)[:48].reshape(2, 24)
    assert status_of(A2, call | {"out": out}) == INVALID
    assert f"out must not overlap {name}" in aclnn.aclGetRecentErrMsg()
    np.testing.assert_array_equal(call[name], before)


def test_an_output_may_interleave_with_an_input(rng):
    call, shared = example("int8-requant", rng), np.zeros((5, 120), np.int8)
    shared[:, :96] = call["x1"]
    assert status_of(A2, call | {"x1": shared[:, :96], "out": shared[:, 96:]}) == 0
    assert_same_bits(shared[:, 96:], run(A2, call))


@pytest.mark.parametrize("name", ["x1", "out"])
def test_a_workspace_on_top_of_a_tensor_is_left_alone(rng, name):
    call = example("int8-requant", rng, (600, 8, 256))
    wanted, arena = run(A2, call), np.zeros(1 << 21, np.int8)
    shared = arena[: call[name].size].reshape(call[name].shape)
    shared[...] = call[name]
    with soc(A2):
        size, executor, _ = phase_one(call | {name: shared})
    assert aclnn.aclnnQuantMatmulV5(arena, size, executor, None) == 0
    assert_same_bits(*((shared, wanted) if name == "out" else (call["out"], wanted)))
    assert name == "out" or np.array_equal(shared, call["x1"])


@pytest.mark.parametrize(("strides", "status"), [((0, 1), INVALID), ((23, 1), INVALID), ((6, 3), INVALID), ((7, 5), 0)])
def test_an_output_must_not_overlap_itself(rng, strides, status):
    buffer = np.zeros(500, F16)
    out = aclnn.aclCreateTensor((5, 24), aclnn.ACL_FLOAT16, strides, 0, ND, None, buffer)
    assert status_of(A2, example("pertoken-fp16", rng) | {"out": out}) == status
    assert buffer.any() == (status == 0)


def test_a_read_only_output(rng):
    call = example("pertoken-fp16", rng)
    assert status_of(A2, call | {"out": LAYOUTS["read-only"](call["out"])}) == INVALID
    assert "out must be writable" in aclnn.aclGetRecentErrMsg()


@pytest.mark.parametrize("name", ["x1", "x2", "x2Scale", "bias", "out"])
@pytest.mark.parametrize("mode", ["int8-static", "int8-int32"])
@pytest.mark.parametrize(("offset", "missing"), [(0, 1), (1, 0), (-1, 0), (2**62, 0)])
def test_a_view_that_leaves_its_buffer(rng, mode, name, offset, missing):
    call = example(mode, rng)
    data = bytearray(call[name].nbytes - missing)
    tensor = aclnn.aclCreateTensor(call[name].shape, descriptor(call[name]).dtype, None, offset, ND, None, data)
    assert status_of(A2, call | {name: tensor}) == INVALID
    assert f": {name} (" in aclnn.aclGetRecentErrMsg()
    assert not call["out"].any()
    assert not any(data)


@pytest.mark.parametrize("label", [ND, aclnn.ACL_FORMAT_FRACTAL_NZ])
def test_an_nz_buffer_needs_its_padding(rng, label):
    call = example("int8-static", rng)
    weight = to_nz(call["x2"])
    for data, status in ((weight.data[:-1], INVALID), (weight.data, 0)):
        x2 = aclnn.aclCreateTensor((96, 24), aclnn.ACL_INT8, None, 0, label, weight.storage_shape, data)
        assert status_of(A2, call | {"x2": x2}, "WeightNz") == status
    assert_same_bits(call["out"], run(A2, call))


def test_a_tensor_without_data(rng):
    assert (
        status_of(A2, example("int8-static", rng) | {"bias": aclnn.aclCreateTensor([24], aclnn.ACL_INT32)}) == NULLPTR
    )
    assert "bias has no data" in aclnn.aclGetRecentErrMsg()


def test_a_size_that_cannot_be_allocated():
    k = 2**50
    x1 = aclnn.aclCreateTensor((2, k), aclnn.ACL_INT8, (0, 0), 0, ND, None, bytes(1))
    x2 = aclnn.aclCreateTensor((k, 2), aclnn.ACL_INT8, (0, 0), 0, ND, None, bytes(1))
    with soc(A5):
        executor = phase_one({"x1": x1, "x2": x2, "x2Scale": np.ones(2, F32), "out": np.zeros((2, 2), BF16)})[1]
    with pytest.raises(MemoryError):
        executor.plan().run(None)


def test_running_out_of_memory_is_a_status():
    x1 = aclnn.aclCreateTensor((2, 2**58), aclnn.ACL_INT8, (0, 0), 0, ND, None, bytes(1))
    call = {"x1": x1, "x2": x1, "transposeX2": True, "x2Scale": np.ones(2, F32), "out": np.zeros((2, 2), BF16)}
    assert status_of(A5, call) == aclnn.ACLNN_ERR_INNER
    assert "out of memory" in aclnn.aclGetRecentErrMsg()

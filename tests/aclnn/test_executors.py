import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.operator_calls import INVALID, NULLPTR
from support.quant_matmul import A2, A5, INT4, descriptor, example, phase_one, run, status_of

from quantemu import aclnn, soc

FREED, INNER_NULLPTR = 561000, 561103
SETTERS = [aclnn.aclSetTensorAddr, aclnn.aclSetInputTensorAddr, aclnn.aclSetOutputTensorAddr]


@pytest.fixture
def call(rng):
    return example("pertoken-fp16", rng)


def chips_differ_on(rng):
    return example("int8-bf16", rng, (40, 24, 96)) | {"x2Scale": np.array([0.3], np.float32), "bias": None}


def planned(call):
    with soc(A2):
        size, executor, status = phase_one(call)
    assert status == 0
    return np.empty(size, np.uint8), size, executor


def test_an_executor_runs_once(call):
    arguments = planned(call)
    assert aclnn.aclnnQuantMatmulV5(*arguments, None) == 0
    call["out"][...] = 0
    assert aclnn.aclnnQuantMatmulV5(*arguments, None) == FREED
    assert "aclSetAclOpExecutorRepeatable" in aclnn.aclGetRecentErrMsg()
    assert not call["out"].any()
    assert aclnn.aclSetAclOpExecutorRepeatable(arguments[2]) == aclnn.aclDestroyAclOpExecutor(arguments[2]) == FREED


def test_only_one_thread_gets_the_single_run(call):
    arguments = planned(call)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: aclnn.aclnnQuantMatmulV5(*arguments), range(8))) == [0] + [FREED] * 7


def test_a_repeatable_executor_reads_the_data_afresh_until_it_is_destroyed(call, rng):
    arguments = planned(call)
    assert aclnn.aclSetAclOpExecutorRepeatable(arguments[2]) == 0
    for _ in range(3):
        for name, array in example("pertoken-fp16", rng).items():
            call[name][...] = array
        assert aclnn.aclnnQuantMatmulV5(*arguments, None) == 0
        assert_same_bits(call["out"], run(A2, call))
    assert aclnn.aclDestroyAclOpExecutor(arguments[2]) == 0
    assert aclnn.aclnnQuantMatmulV5(*arguments, None) == FREED


@pytest.mark.parametrize("set_address", SETTERS)
def test_tensors_can_get_their_data_after_phase_one(call, set_address):
    tensors = {name: aclnn.aclCreateTensor(array.shape, descriptor(array).dtype) for name, array in call.items()}
    arguments = planned(tensors)
    for name, tensor in tensors.items():
        assert set_address(arguments[2], 0, tensor, call[name]) == 0
    assert aclnn.aclnnQuantMatmulV5(*arguments, None) == 0
    assert_same_bits(call["out"], run(A2, call))


@pytest.mark.parametrize("set_address", SETTERS)
def test_bad_addresses(call, set_address):
    executor, tensor = planned(call)[2], descriptor(call["x1"])
    assert set_address(None, 0, tensor, b"") == set_address(executor, 0, None, b"") == INNER_NULLPTR
    assert set_address(executor, 0, call["x1"], b"") == set_address(executor, 0, tensor, 0x1000) == INVALID


@pytest.mark.parametrize("function", [aclnn.aclSetAclOpExecutorRepeatable, aclnn.aclDestroyAclOpExecutor])
def test_things_that_are_not_executors(function):
    assert (function(None), function("executor")) == (INNER_NULLPTR, FREED)


def test_phase_two_checks_its_executor(call):
    workspace, size, executor = planned(call)
    assert aclnn.aclnnQuantMatmulV5(workspace, size, None, None) == NULLPTR
    assert aclnn.aclnnQuantMatmulV5(workspace, size, 7, None) == FREED
    assert aclnn.aclnnQuantMatmulV4(workspace, size, executor, None) == INVALID
    assert aclnn.aclnnQuantMatmulV5(None, size, executor, None) == NULLPTR
    assert aclnn.aclnnQuantMatmulV5(workspace, size, executor, None) == FREED


@pytest.mark.parametrize(
    "spoil",
    [
        lambda buffer, size: (buffer[:-1], size),
        lambda buffer, size: (buffer, size - 1),
        lambda buffer, size: (None, 0),
        lambda buffer, size: (bytes(size), size),
        lambda buffer, size: (buffer.repeat(2)[::2], size),
        lambda buffer, size: ("workspace", size),
        lambda buffer, size: (buffer, float(size)),
    ],
)
def test_bad_workspaces(call, spoil):
    workspace, size, executor = planned(call)
    assert aclnn.aclnnQuantMatmulV5(*spoil(workspace, size), executor, None) == INVALID
    assert ": workspace" in aclnn.aclGetRecentErrMsg()
    assert not call["out"].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x1", [[1, 2]]),
        ("x2", np.array([["a"]])),
        ("x2Scale", 0.5),
        ("bias", np.zeros(24, object)),
        ("transposeX1", "False"),
        ("transposeX2", np.zeros(2)),
        ("groupSize", 1.0),
        ("groupSize", 2**63),
        ("bias", aclnn.aclCreateTensor([-24], aclnn.ACL_FLOAT)),
        ("bias", aclnn.aclCreateTensor([24.0], aclnn.ACL_FLOAT)),
        ("bias", aclnn.aclCreateTensor([24], 99)),
        ("bias", aclnn.aclCreateTensor([24], aclnn.ACL_FLOAT, [1, 1])),
        ("bias", aclnn.aclCreateTensor([24], aclnn.ACL_FLOAT, tensorData=[0.0] * 24)),
        ("bias", aclnn.aclCreateTensor([24], aclnn.ACL_FLOAT, tensorData=np.zeros(48, np.float32)[::2])),
        ("bias", aclnn.aclCreateTensor([24], aclnn.ACL_FLOAT, tensorData=np.zeros(24, ">f4"))),
        ("x1", aclnn.aclCreateTensor([5, 96], aclnn.ACL_INT4, tensorData=np.zeros((5, 96), INT4))),
    ],
)
def test_arguments_of_the_wrong_kind(call, name, value):
    assert status_of(A2, call | {name: value}) == INVALID
    assert aclnn.aclGetRecentErrMsg().partition(": ")[2].startswith((f"{name} must", f"{name} is malformed"))


def test_the_chip_is_fixed_in_phase_one(rng):
    call = chips_differ_on(rng)
    arguments = planned(call)
    with soc(A5):
        assert aclnn.aclnnQuantMatmulV5(*arguments, None) == 0
    assert_same_bits(call["out"], run(A2, call))
    assert (call["out"] != run(A5, call)).any()


def test_threads_with_different_chips(rng):
    call = chips_differ_on(rng)
    wanted = {chip: run(chip, call) for chip in (A2, A5)}
    assert (wanted[A2] != wanted[A5]).any()
    with ThreadPoolExecutor(4) as pool:
        for chip, out in pool.map(lambda chip: (chip, run(chip, call)), [A2, A5] * 50):
            assert_same_bits(out, wanted[chip])


def test_a_message_belongs_to_its_thread_and_is_read_once(call):
    assert status_of(A2, call | {"x1": None}) == NULLPTR
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(aclnn.aclGetRecentErrMsg).result() is None
    assert "x1" in aclnn.aclGetRecentErrMsg()
    assert aclnn.aclGetRecentErrMsg() is None


def test_numpy_error_settings_do_not_matter(call):
    call["x1Scale"][:] = call["x2Scale"][:] = 1e30
    with np.errstate(all="raise"):
        assert np.isinf(run(A2, call)).any()


def test_destroying_a_descriptor_leaves_its_data(call):
    before = call["x1"].copy()
    assert aclnn.aclDestroyTensor(descriptor(call["x1"])) == aclnn.aclDestroyTensor(None) == 0
    np.testing.assert_array_equal(call["x1"], before)


def test_phases_have_the_c_parameter_names():
    assert list(inspect.signature(aclnn.aclnnQuantMatmulV3GetWorkspaceSize).parameters)[2:4] == ["scale", "offset"]
    assert list(inspect.signature(aclnn.aclnnQuantMatmulV3).parameters) == [
        "workspace",
        "workspaceSize",
        "executor",
        "stream",
    ]


def test_every_constant_is_a_module_attribute():
    for constants in (aclnn.aclDataType, aclnn.aclFormat, aclnn.aclnnStatus):
        assert all(getattr(aclnn, member.name) is member for member in constants)

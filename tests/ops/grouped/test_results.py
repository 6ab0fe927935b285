"""The grouped operator's bytes."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.arrays import LAYOUTS, WRITABLE_LAYOUTS
from support.grouped_calls import OPERATOR, Experts, device_bytes
from support.operator_calls import (
    INVALID,
    NULLPTR,
    UNWRITTEN,
    assert_refused,
    attempt,
    blank,
    is_unwritten,
    run,
    unwritten,
)

import quantemu
from quantemu import aclnn, reference
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, ELEMENTS
from quantemu.reference.activations import gelu

E8M0_TYPE, E4M3_TYPE = ml_dtypes.float8_e8m0fnu, ml_dtypes.float8_e4m3fn
FP8_OUTPUTS = [(dtype, scale_alg, 0.0) for dtype in (E4M3, E5M2) for scale_alg in (0, 1)]
FP4_OUTPUTS = [(E1M2, 0, 0.0), (E2M1, 0, 0.0), *[(E2M1, 2, limit) for limit in (0.0, 6.0, 7.0, 6.5, 12.0)]]
CALLS = [(x, E4M3, *output) for x in (E4M3, E5M2) for output in FP8_OUTPUTS]
CALLS += [(x, weight, *output) for x, weight in ((E2M1, E1M2), (E1M2, E2M1)) for output in FP8_OUTPUTS + FP4_OUTPUTS]
CALLS += [(E2M1, E2M1, E2M1, 0, 0.0), (E1M2, E1M2, E1M2, 0, 0.0)]


def outputs(call, dtype=E4M3):
    m, n = len(call.x), call.weight.shape[2]
    return unwritten(dtype, (m, n)), unwritten(E8M0, (m, n // 64, 2))


def assert_owned_rows(got, wanted):
    """The owned rows are right, and the rest were left alone."""
    for array, rows in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(array[: len(rows)].view(np.uint8), rows)
        assert is_unwritten(array[len(rows) :])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("x_dtype", "weight_dtype", "y_dtype", "scale_alg", "limit"), CALLS)
def test_every_dtype_and_rule_in_both_apis(x_dtype, weight_dtype, y_dtype, scale_alg, limit, transposed):
    call = Experts.random([2, 0, 3], x_dtype=x_dtype, weight_dtype=weight_dtype)
    codes, scales = call.expected(y_dtype, scale_alg, limit)

    y, y_scale = np.empty(codes.size * ELEMENTS[y_dtype].bits // 8, np.uint8), unwritten(E8M0, scales.shape)
    described = aclnn.aclCreateTensor(codes.shape, y_dtype, tensorData=y)
    run(OPERATOR, *call.arguments(described, y_scale, transposed, scaleAlg=scale_alg, dstTypeMax=limit))
    np.testing.assert_array_equal(y, device_bytes(codes, y_dtype))
    np.testing.assert_array_equal(y_scale.view(np.uint8), scales)

    prepared = quantemu.to_nz(call.weight, transposed=transposed, dtype=weight_dtype)
    viewed = call.weight.swapaxes(1, 2).copy().swapaxes(1, 2) if transposed else call.weight
    for weight in (prepared, viewed):
        got = call.through_numpy(weight, out_dtype=y_dtype, scale_alg=scale_alg, dst_type_max=limit)
        assert_owned_rows(got, (codes, scales))


@pytest.mark.parametrize("scale_alg", [0, 1])
def test_output_groups_of_64_fill_both_slots(scale_alg):
    call = Experts.random([4, 4])
    with quantemu.soc("Ascend950", mx_output_group=64):
        y, scale = call.through_numpy(scale_alg=scale_alg)
    assert_owned_rows((y, scale), call.expected(scale_alg=scale_alg, group=64))
    assert not np.array_equal(scale, call.expected(scale_alg=scale_alg)[1])


@pytest.mark.parametrize("counts", [[0, 0, 3, 2], [3, 0, 0, 2], [3, 2, 0, 0], [0, 70, 0, 1, 0]])
@pytest.mark.parametrize("list_type", [0, 1])
def test_empty_experts_and_unowned_rows(counts, list_type):
    call = Experts.random(counts, k=33, n=64, spare_rows=2)
    got, entries = outputs(call), np.array(counts) if list_type else np.cumsum(counts)
    run(OPERATOR, *call.arguments(*got, groupList=entries, groupListType=list_type))
    assert_owned_rows(got, call.expected())
    assert not any(array[-2:].any() for array in call.through_numpy())


def test_no_expert_owns_a_row():
    call = Experts.random([0, 0], spare_rows=3)
    got = outputs(call)
    run(OPERATOR, *call.arguments(*got))
    assert all(map(is_unwritten, got))
    assert not any(array.any() for array in call.through_numpy())


def test_1024_groups():
    call = Experts.random([int(expert % 7 == 1) for expert in range(1024)], k=8, n=64)
    assert call.counts[-1] == 1
    got = outputs(call)
    run(OPERATOR, *call.arguments(*got))
    assert_owned_rows(got, call.expected())


@pytest.mark.parametrize(("m", "experts", "n"), [(0, 2, 64), (3, 0, 64), (3, 2, 0)])
def test_an_empty_call_returns_zeros(m, experts, n):
    call = Experts.random([0] * experts, n=n, spare_rows=m)
    y, scale = call.through_numpy()
    assert (y.shape, scale.shape) == ((m, n), (m, n // 64, 2))
    assert not y.any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "padding"), [(E4M3, 0x7F), (E2M1, 0xF)])
def test_nz_padding_and_a_finite_spare_scale_have_no_effect(dtype, padding, transposed):
    call = Experts.random([2, 2], k=70, x_dtype=dtype, weight_dtype=dtype)
    wanted, got = call.expected(), outputs(call)
    call.x_scale[:, 1, 1] = call.weight_scale[:, 1, :, 1] = 254
    run(OPERATOR, *call.arguments(*got, transposed, weight=[call.nz_weight(transposed, padding)]))
    assert_owned_rows(got, wanted)


def test_nan_in_the_spare_scale_slot_spoils_a_row_or_an_experts_column():
    call = Experts.random([2, 2], k=70)
    call.x_scale[0, 1, 1] = call.weight_scale[1, 1, 40, 1] = 255
    _, scale = call.through_numpy()
    assert np.array_equal(scale.reshape(4, 4) == 255, [[1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0]])


def test_scale_bytes_0_and_255_and_nan_codes():
    call = Experts.random([4], k=64, n=64)
    clean_y, clean_scale = call.expected()
    call.x_scale[0], call.x_scale[1, 0, 1], call.x[2, 5] = 0, 255, 0x7F
    y, scale = call.through_numpy()
    assert (scale[0] == 0).all()
    assert set(y[0]) == {0x00, 0x80}
    assert (scale[1:3] == 255).all()
    assert not y[1:3].any()
    assert_owned_rows((y[3:], scale[3:]), (clean_y[3:], clean_scale[3:]))


@pytest.mark.parametrize(
    ("entries", "list_type", "words"),
    [
        ([-1, 2, 4], 0, ["negative", "groupList[0] = -1"]),
        ([3, 2, 4], 0, ["fall", "groupList[1] = 2 after 3"]),
        ([1, 2, 5], 0, ["M = 4", "groupList[2] = 5"]),
        ([3, -1, 1], 1, ["negative", "groupList[1] = -1"]),
        ([2, 2, 1], 1, ["M = 4", "5 rows"]),
        ([2, 2**63 - 1, 2**63 - 1], 1, ["M = 4"]),
    ],
)
def test_a_bad_group_list_writes_nothing(entries, list_type, words):
    call = Experts.random([1, 1, 2])
    got = outputs(call)
    outcome = attempt(OPERATOR, *call.arguments(*got, groupList=np.array(entries), groupListType=list_type))
    assert_refused(outcome, INVALID, *words)
    assert all(map(is_unwritten, got))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_bare_inputs_are_read_by_logical_index(layout, transposed):
    call, lay = Experts.random([3, 2]), LAYOUTS[layout]
    wanted, got = call.expected(), outputs(call)
    x, x_scale, weight_scale = lay(call.x.view(E4M3_TYPE)), lay(call.x_scale), lay(call.weight_scale)
    inputs = {
        "x": x,
        "groupList": lay(np.array([3, 5])),
        "weight": [quantemu.to_nz(call.weight.view(E4M3_TYPE), transposed=transposed)],
        "weightScale": [weight_scale.view(E8M0_TYPE)],
        "xScaleOptional": x_scale.view(E8M0_TYPE),
    }
    run(OPERATOR, *call.arguments(*got, **inputs))
    assert_owned_rows(got, wanted)
    weight, ends = lay(call.weight.view(E4M3_TYPE)), lay(np.array([3, 5], np.int32))
    assert_owned_rows(quantemu.grouped_matmul_activation_quant(x, weight, x_scale, weight_scale, ends), wanted)


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("y_dtype", [E4M3, E2M1, E1M2])
def test_strided_outputs_keep_their_unowned_rows(layout, y_dtype):
    call = Experts.random([2, 1], x_dtype=E2M1, weight_dtype=E2M1, spare_rows=2)
    y, y_scale = (WRITABLE_LAYOUTS[layout](array) for array in outputs(call, y_dtype))
    if y_dtype is E1M2:  # uint8 codes don't say what they hold, so this one needs a descriptor
        nibbles = np.full((5, 128), UNWRITTEN, np.uint8)
        run(OPERATOR, *call.arguments(aclnn.aclCreateTensor((5, 128), E1M2, (256, 1), tensorData=nibbles), y_scale))
        assert is_unwritten(nibbles[:, 64:])
        assert_owned_rows([nibbles[:, :64]], [device_bytes(call.expected(E1M2)[0], E1M2).reshape(3, 64)])
    else:
        run(OPERATOR, *call.arguments(y, y_scale))
        assert_owned_rows((y, y_scale), call.expected(y_dtype))


def test_a_transposed_scale_is_dense_whatever_its_first_stride():
    call = Experts.random([2, 2])
    got, stored = outputs(call), np.concatenate([[9] * 5, call.weight_scale.swapaxes(1, 2).ravel()]).astype(np.uint8)
    scale = aclnn.aclCreateTensor(call.weight_scale.shape, E8M0, (10**9, 2, 4, 1), 5, tensorData=stored)
    run(OPERATOR, *call.arguments(*got, True, weightScale=[scale]))
    assert_owned_rows(got, call.expected())


def test_bad_buffers_are_refused_before_anything_is_written():
    call = Experts.random([2, 2], k=128)
    y, y_scale = outputs(call)
    frozen = unwritten(E8M0, y_scale.shape)
    frozen.flags.writeable = False
    short = aclnn.aclCreateTensor(call.x.shape, E4M3, tensorData=bytes(511))
    assert_refused(attempt(OPERATOR, *call.arguments(y, frozen)), INVALID, "yScale", "read-only")
    assert_refused(attempt(OPERATOR, *call.arguments(y, y_scale, x=y)), INVALID, "y must not overlap x")
    inside = y.reshape(-1)[:16].view(E8M0_TYPE).reshape(4, 2, 2)
    assert_refused(attempt(OPERATOR, *call.arguments(y, inside)), INVALID, "yScale must not overlap y")
    assert_refused(attempt(OPERATOR, *call.arguments(y, y_scale, x=short)), INVALID, "x (", "511")
    assert_refused(attempt(OPERATOR, *call.arguments(y, blank(E8M0, (4, 2, 2)))), NULLPTR, "yScale")
    assert all(map(is_unwritten, (y, y_scale)))


@pytest.mark.parametrize("accumulator", ["truncating", "fp32", "rounded"])
def test_a_plan_offers_its_job_without_running_it_or_copying_the_weight(accumulator):
    call = Experts.random([1, 2], spare_rows=1)
    got, weight = outputs(call), call.nz_weight()
    with quantemu.soc("Ascend950", accumulator=accumulator):
        _, executor, _ = getattr(aclnn, f"{OPERATOR}GetWorkspaceSize")(*call.arguments(*got, weight=[weight]))
    job = next(executor.plan().jobs())
    assert job.sum.accumulator == accumulator
    assert np.shares_memory(job.b.data, weight.data)
    reference.matmul(job)
    np.testing.assert_array_equal(job.out[0, :3].view(np.uint8), call.expected()[0])
    assert all(map(is_unwritten, got))


def test_the_numpy_api_does_not_copy_a_bare_weight():
    call = Experts.random([1], k=64, n=64)
    call.counts += [0] * 1023
    call.weight = np.tile(call.weight, (1024, 1, 1))
    call.weight_scale = np.tile(call.weight_scale, (1024, 1, 1, 1))
    tracemalloc.start()
    try:
        call.through_numpy()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < call.weight.nbytes / 4


def sum_that_gives(pattern):
    """Return a product with few bits whose GELU is the bfloat16 `pattern`."""
    if pattern == 0x7F80:
        return 2.0**128
    sizes = np.arange(0x04000, 0x44000, dtype=np.uint32)
    candidates = ((sizes | (pattern & 0x8000) << 4) << 12).view(np.float32)
    matches = np.flatnonzero(gelu(candidates).view(np.uint32) == pattern << 16)
    return float(candidates[max(matches, key=lambda index: sizes[index] & -int(sizes[index]) % 2**20)])


@pytest.mark.parametrize(
    ("activations", "y_dtype", "scale_alg", "limit", "scale", "codes"),
    [
        ("3FF0 3F57 BE23 8000", E4M3, 0, 0, 0x77, "7E 75 E2 80"),
        ("3FF0 3F57 BE23 8000", E5M2, 0, 0, 0x70, "7B 77 ED 80"),
        ("3FF0 3F57 BE23 8000", E2M1, 0, 0, 0x7D, "7 5 9 8"),
        ("3FF0 3F57 BE23 8000", E1M2, 0, 0, 0x7F, "7 3 9 8"),
        ("3FF0 3F57 BE23 8000", E4M3, 1, 0, 0x78, "77 6D DA 80"),
        ("3FF0 3F57 BE23 8000", E5M2, 1, 0, 0x71, "78 73 E9 80"),
        ("43E0 3F88", E4M3, 1, 0, 0x7F, "7E 38"),
        ("43E1 3F88", E4M3, 1, 0, 0x80, "76 30"),
        ("40C0 4020 BE23 3E80", E2M1, 2, 0, 0x7F, "7 4 8 0"),
        ("40C1 4020 BE23 3E80", E2M1, 2, 0, 0x80, "5 2 8 0"),
        ("40C1 4020 BE23 3E80", E2M1, 2, 1e-7, 0x80, "5 2 8 0"),
        ("40E0 4020 BE23 3E80", E2M1, 2, 7, 0x7F, "7 4 8 0"),
        ("40E1 4020 BE23 3E80", E2M1, 2, 7, 0x80, "6 2 8 0"),
        ("40E1 4020 BE23 3E80", E2M1, 2, 8, 0x7F, "7 4 8 0"),
        ("0400 8380", E4M3, 0, 0, 0x00, "00 80"),
        ("0400 8380", E4M3, 1, 0, 0x00, "78 F0"),
        ("7F80 BE23", E4M3, 0, 0, 0xFF, "00 00"),
    ],
)
def test_known_groups(activations, y_dtype, scale_alg, limit, scale, codes):
    call = Experts.with_sums([sum_that_gives(int(pattern, 16)) for pattern in activations.split()])
    y, y_scale = call.through_numpy(out_dtype=y_dtype, scale_alg=scale_alg, dst_type_max=limit)
    wanted = [int(code, 16) for code in codes.split()]
    assert y[0].tolist() == wanted + [0] * (64 - len(wanted))
    assert y_scale.tolist() == [[[scale, 0]]]


def test_the_ceiling_rule_carries_out_of_a_subnormal_product():
    # GELU halves this, and an eighth of the result is 1.5 * 2 ** -127.
    _, scale = Experts.with_sums([1.5 * 2.0**-123]).through_numpy(out_dtype=E2M1, scale_alg=2, dst_type_max=8)
    assert scale[0, 0, 0] == 1


def test_a_known_whole_call():
    weight = np.zeros((2, 32, 64), np.uint8)
    weight[..., :4] = 0x38, 0xB8, 0x44, 0x30
    weight_scale = np.array([0x7F, 0x80], np.uint8).repeat(128).reshape(2, 1, 64, 2)
    x, x_scale = np.full((3, 32), 0x38, np.uint8), np.full((3, 1, 2), 0x7A, np.uint8)
    call = Experts(x, weight, x_scale, weight_scale, [1, 1], E4M3, E4M3)
    got, codes = outputs(call), np.zeros((2, 64), np.uint8)
    codes[:, :4] = [0x6D, 0xDA, 0x7C, 0x63], [0x70, 0xC4, 0x7C, 0x65]
    run(OPERATOR, *call.arguments(*got, groupList=np.array([1, 1]), groupListType=1))
    assert_owned_rows(got, (codes, [[[0x78, 0]], [[0x79, 0]]]))

"""What GroupedMatmul refuses, with which status and words, and that it then writes nothing."""

import numpy as np
import pytest
from support.grouped_matmul import as_lists, attempt, example, phase_one, run
from support.operator_calls import INVALID, NULLPTR, RUNTIME, assert_refused, is_unwritten
from support.quant_matmul import A2, A5, BF16, E4M3, E5M2, E8M0, F16, F32, INT4, blank

from quantemu import aclnn, to_nz

NZ = aclnn.ACL_FORMAT_FRACTAL_NZ
E, M, K, N = 3, 6, 256, 64


def call_of(mode, **sizes):
    return example(mode, np.random.default_rng(0), (2, 0, 3), **sizes)


def e1m2(*shape, **more):
    return aclnn.aclCreateTensor(
        shape, aclnn.ACL_FLOAT4_E1M2, None, 0, more.get("format", 2), more.get("storage"), None
    )


def turned(dtype, *shape, **more):
    return blank(dtype, *shape, strides=(shape[1] * shape[2], 1, shape[1]), **more)


def refuses(chip, call, status, *words, version=None):
    *outcome, out = attempt(chip, call, version)
    assert_refused(outcome, status, *words)
    assert is_unwritten(out)


@pytest.mark.parametrize("key", ["x", "weight", "out"])
@pytest.mark.parametrize("missing", [None, [], [None], [blank(np.int8, 1, 1), None]])
def test_a_missing_tensor_goes_before_a_bad_attribute(key, missing):
    assert phase_one(A2, call_of("int8-fp16") | {key: missing, "groupType": 7})[3] == NULLPTR
    assert key in aclnn.aclGetRecentErrMsg()


@pytest.mark.parametrize(
    ("mode", "chip", "changes", "why"),
    [
        ("int8-fp16", A2, {"x": blank(F16, M, K)}, "16-bit sums"),
        ("int8-fp16", A2, {"groupType": -1, "splitItem": 0, "groupListType": 0}, "disagree"),
        ("int8-fp16", A2, {"x": [blank(np.int8, M, K)] * 2}, "disagree"),
        ("int8-float", A5, {"actType": 5}, "SiLU"),
        ("fp8-dynamic", A5, {"groupType": 2}, "along K"),
        ("a8w4", A2, {"tuningConfig": [0, 1]}, "another weight layout"),
        ("a8w4", A2, {"offset": blank(F32, E, 1, N)}, "several groups"),
        ("a8w4", A5, {}, "ACL_INT4"),
        ("mxfp8", A5, {"weight": e1m2(E, K, N)}, "E1M2"),
        ("mxfp8", A5, {"scale": blank(E8M0, E, 4, N, 2, format=NZ)}, "a scale in"),
    ],
)
def test_a_mode_that_is_left_out_says_why(mode, chip, changes, why):
    refuses(chip, call_of(mode) | changes, RUNTIME, "is not emulated", why)


@pytest.mark.parametrize(
    ("mode", "chip", "changes", "words"),
    [
        ("int8-fp16", A2, {"x": blank(F16, M, K), "actType": 3}, "actType must be"),
        ("int8-fp16", A2, {"groupType": -1}, "splitItem must be 0 or 1"),
        ("int8-fp16", A2, {"groupType": 2}, "groupType must be 0"),
        ("int8-fp16", A2, {"splitItem": 1}, "splitItem must be 2 or 3"),
        ("int8-fp16", A2, {"groupListType": 2}, "rank 2"),
        ("int8-fp16", A2, {"groupList": None}, "groupList is required"),
        ("int8-fp16", A2, {"groupList": np.int32([2, 0, 3])}, "ACL_INT64"),
        ("int8-fp16", A2, {"groupList": np.array([2, 3])}, "(E) = (3,)"),
        ("int8-fp16", A2, {"tuningConfig": [M + 1]}, "0 to 6, got 7"),
        ("int8-fp16", A2, {"tuningConfig": [-1]}, "got -1"),
        ("int8-fp16", A2, {"activationInput": blank(F32, 1)}, "activationInput"),
        ("int8-fp16", A2, {"dynQuantScaleOut": blank(F32, M)}, "dynQuantScaleOut"),
        ("int8-fp16", A2, {"scale": None}, "scale must be ACL_FLOAT"),
        ("int8-fp16", A2, {"scale": blank(F32, E)}, "(E, N) = (3, 64)"),
        ("int8-fp16", A2, {"bias": blank(F32, E, N)}, "bias must be None or ACL_INT32"),
        ("int8-fp16", A2, {"perTokenScale": blank(F32, M, 1)}, "(M) = (6,)"),
        ("int8-fp16", A2, {"perTokenScale": [blank(F32, M)] * 2}, "one tensor"),
        ("int8-fp16", A2, {"x": blank(np.int8, M, K, strides=(1, M))}, "x must not be transposed"),
        ("int8-fp16", A2, {"weight": blank(np.int8, E, N, K)}, "K = 256"),
        ("int8-fp16", A2, {"weight": blank(np.int8, K, N)}, "(E, K, N)"),
        ("int8-fp16", A2, {"weight": blank(np.int8, 1025, K, N)}, "1 to 1024"),
        ("int8-fp16", A2, {"weight": blank(np.int8, E, K, 65536)}, "at most 65535"),
        ("int8-fp16", A2, {"weight": blank(np.int8, E, K, 48, format=NZ)}, "N of 32"),
        ("int8-fp16", A2, {"x": blank(np.int8, M, 0), "weight": blank(np.int8, E, 0, N)}, "must be positive"),
        ("int8-bf16", A2, {"scale": blank(F32, E, N)}, "scale must be ACL_BF16"),
        ("int8-bf16", A2, {"bias": blank(BF16, E, N)}, "stacked NZ weight"),
        ("int8-requant", A2, {"actType": 1}, "actType must be 0"),
        ("int8-requant", A2, {"weight": blank(np.int8, E, K, N, format=NZ)}, "must be ND"),
        ("int8-requant", A5, {"scale": blank(np.uint64, E)}, "(E, N)"),
        ("int8-float", A5, {"bias": blank(F16, E, N)}, "dtype of out"),
        ("int8-float", A5, {"actType": 1, "scale": blank(F32, E)}, "(E, N)"),
        ("int8-float", A5, {"weight": blank(np.int8, E, K, N, format=NZ)}, "aclnnGroupedMatmulWeightNz"),
        ("a8w4", A2, {"groupListType": 2, "groupList": blank(np.int64, E, 2)}, "0 or 1 in mode gmm-a8w4"),
        ("a8w4", A2, {"scale": blank(np.uint64, E, N)}, "(E, G, N)"),
        ("a8w4", A2, {"scale": blank(np.uint64, E, 3, N)}, "divide K"),
        ("a8w4", A2, {"scale": blank(np.uint64, E, K, N)}, "even length"),
        ("a8w4", A2, {"scale": blank(np.uint64, E, 0, N)}, "divide K"),
        ("a8w4", A2, {"weight": turned(INT4, E, K, N)}, "must not be transposed"),
        ("a8w4", A2, {"x": blank(np.int8, M, 18496), "weight": blank(INT4, E, 18496, N)}, "at most 18432"),
        ("a8w4", A2, {"scale": blank(np.uint64, E, 1, N), "offset": blank(F32, E, 1, N)}, "beside an offset"),
        ("a4w4", A2, {"perTokenScale": None}, "perTokenScale must be ACL_FLOAT"),
        ("a4w4", A2, {"weight": turned(INT4, E, K, N)}, "must be NZ"),
        ("a4w4", A2, {"weight": turned(INT4, E, K, N, format=NZ), "scale": blank(np.uint64, E, 8, N)}, "of 64"),
        ("fp8-dynamic", A2, {}, "the other chip"),
        ("fp8-block", A5, {"perTokenScale": blank(F32, M, 2, strides=(1, M))}, "must not be transposed"),
        ("fp8-block", A5, {"weight": turned(E4M3, E, K, N), "scale": blank(F32, E, 2, 1)}, "both be transposed"),
        ("mxfp8", A5, {"weight": turned(E4M3, E, K, N), "scale": blank(E8M0, E, 4, N, 2)}, "both be transposed"),
        ("mxfp8", A5, {"perTokenScale": blank(E8M0, M, 4, 2, strides=(2, 2 * M, 1))}, "must not be transposed"),
        ("mxfp8", A5, {"bias": blank(F32, E, N)}, "bias must be None"),
        ("mxfp4", A5, {"x": e1m2(M, K)}, "E1M2 needs an NZ weight"),
        ("mxfp4", A5, {"weight": blank(F32, E, K, N // 8)}, "dtype of weight"),
    ],
)
def test_illegal_calls(mode, chip, changes, words):
    refuses(chip, call_of(mode) | changes, INVALID, words)


@pytest.mark.parametrize(
    ("mode", "changes", "words"),
    [
        ("int8-float", {}, "bare array"),
        ("int8-float", {"weight": blank(np.int8, E, K, N)}, "format of weight"),
        ("int8-float", {"weight": blank(np.int8, E, K, N, format=NZ, storage=(E, 16, 2, 16, 32))}, "storage shape"),
        ("mxfp8", {"x": blank(E5M2, M, K), "weight": to_nz(np.zeros((E, K, N), E4M3))}, "E5M2"),
        ("mx-a8w4", {"weight": to_nz(call_of("mxfp4")["weight"], c0=32)}, "NZ and transposed"),
        ("mx-a8w4", {"weight": to_nz(call_of("mxfp4")["weight"], transposed=True)}, "storage shape"),
    ],
)
def test_illegal_nz_weights(mode, changes, words):
    refuses(A5, call_of(mode) | changes, INVALID, words, version="WeightNz")


@pytest.mark.parametrize(
    ("key", "last", "words"),
    [
        ("weight", [blank(np.int8, K, N + 1)], "agree in dtype, shape"),
        ("weight", [blank(INT4, K, N)], "agree in dtype, shape"),
        ("weight", [blank(np.int8, K, N, format=NZ)], "agree in dtype, shape"),
        ("weight", [blank(np.int8, K, N, strides=(1, K))], "all be transposed or none"),
        ("weight", [blank(np.int8, K, N)] * 127, "at most 128"),
        ("scale", [], "as many tensors as weight, 3, got 2"),
        ("scale", [None], "scale[2] is required"),
        ("scale", [blank(BF16, N)], "agree in dtype, shape"),
        ("bias", [blank(np.int32, 1)], "agree in dtype, shape"),
    ],
)
def test_ragged_lists(key, last, words):
    call = as_lists(call_of("int8-fp16"))
    refuses(A2, call | {key: call[key][:-1] + last}, INVALID, words)


def test_an_array_is_never_read_as_nz():
    call = as_lists(call_of("int8-fp16"))
    call["weight"][0] = blank(np.int8, K, N)
    refuses(A2, call, INVALID, "bare array", version="WeightNz")


@pytest.mark.parametrize(("mode", "chip"), [("a4w4", A2), ("int8-float", A5), ("mxfp8", A5)])
def test_lists_that_a_mode_does_not_take(mode, chip):
    refuses(chip, as_lists(call_of(mode)), INVALID, f"in mode gmm-{mode}")


@pytest.mark.parametrize(
    ("list_type", "entries", "words"),
    [
        (0, [2, 1, 5], "must not fall"),
        (0, [2, 2, 7], "must not pass"),
        (1, [2, -1, 3], "must not be negative"),
        (1, [2, 2**63 - 1, 2**63 - 1], "must not pass"),
        (2, [[0, 1], [3, 1], [1, 0]], "experts 0 to 2, got [3, 1] in line 1"),
        (2, [[-1, 1], [0, 0], [1, 0]], "experts 0 to 2"),
        (2, [[1, 2], [0, -1], [2, 0]], "must not be negative"),
        (2, [[1, 4], [0, 3], [2, 0]], "must not pass"),
    ],
)
def test_a_bad_group_list_fails_phase_two(list_type, entries, words):
    call = call_of("int8-fp16") | {"groupList": np.array(entries), "groupListType": list_type}
    assert phase_one(A2, call)[3] == 0
    refuses(A2, call, INVALID, words)


def test_a_short_buffer_is_refused_even_for_an_idle_expert():
    call = as_lists(call_of("int8-fp16"))
    call["weight"][1] = aclnn.aclCreateTensor((K, N), aclnn.ACL_INT8, None, 0, 2, None, np.zeros(9, np.uint8))
    refuses(A2, call, INVALID, "weight[1]", "its buffer has 9")


@pytest.mark.parametrize("absent", [None, [], [None], [blank(F16, 0)]])
def test_the_ways_to_leave_a_list_out(absent):
    call = call_of("int8-fp16") | {"bias": None}
    others = dict.fromkeys(("bias", "offset", "antiquantScale", "activationInput", "dynQuantScaleOut"), absent)
    assert run(A2, call | others).tobytes() == run(A2, call).tobytes()


def test_an_int32_result_reads_no_scale():
    call = call_of("int8-int32")
    unread = {"scale": blank(np.int64, 7), "perTokenScale": blank(F32, 2, 2)}
    assert run(A2, call | unread).tobytes() == run(A2, call).tobytes()


@pytest.mark.parametrize("mode", ["a8w4", "a4w4"])
def test_without_rows_no_token_scale_is_needed(mode):
    call = example(mode, np.random.default_rng(0), (0, 0), spare_rows=0)
    assert run(A2, call | {"perTokenScale": None}).shape == (0, N)

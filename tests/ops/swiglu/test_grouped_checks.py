"""What the grouped SwiGLU operators refuse, and with which status."""

import numpy as np
import pytest
from support.operator_calls import (
    INVALID,
    NULLPTR,
    OK,
    RUNTIME,
    assert_refused,
    attempt,
    blank,
    is_unwritten,
    plan,
    unwritten,
)

from quantemu import AclnnError, QuantemuWarning, grouped_matmul_swiglu_quant, soc, to_nz
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, INT4, INT8, INT32, INT64, UINT64
from quantemu.ops.registry import OPERATORS

A2, A5, NAME = "Ascend910B", "Ascend950", "aclnnGroupedMatmulSwigluQuant"
M, K, N = 6, 64, 128


def nz(dtype, shape, c0, strides=None):
    *stack, k, n = shape
    rows, columns = (n, k) if strides else (k, n)
    return blank(dtype, shape, strides, 29, (*stack, -(-columns // c0), -(-rows // 16), 16, c0))


def per_token(k=K, n=N):
    return {
        "x": blank(INT8, (M, k)),
        "weight": [nz(INT8, (2, k, n), 32)],
        "weightScale": [blank(FP32, (2, n))],
        "xScale": blank(FP32, (M,)),
        "groupList": blank(INT64, (2,)),
        "output": blank(INT8, (M, n // 2)),
        "outputScale": blank(FP32, (M,)),
    }


def first(call):
    return call | {"weight": call["weight"][0], "weightScale": call["weightScale"][0]}


def listed(n=N):
    return per_token(n=n) | {"weight": [nz(INT8, (K, n), 32)] * 2, "weightScale": [blank(FP32, (n,))] * 2}


def a8w4(k=K):
    weight, correction = [blank(INT32, (2, k, N // 8))], [blank(FP32, (2, N))]
    return per_token(k) | {"weight": weight, "weightScale": [blank(UINT64, (2, N))], "weightAssistMatrix": correction}


def mx(x=E4M3, weight=E4M3, y=E4M3, k=K, n=N):
    return per_token() | {
        "x": blank(x, (M, k)),
        "weight": [blank(weight, (2, k, n))],
        "weightScale": [blank(E8M0, (2, 1, n, 2))],
        "xScale": blank(E8M0, (M, 1, 2)),
        "dequantMode": 2,
        "quantMode": 2,
        "output": blank(y, (M, n // 2)),
        "outputScale": blank(E8M0, (M, -(-n // 128), 2)),
    }


def in_order(version, call):
    return [call.get(p.name, p.default) for p in OPERATORS[NAME + version].parameters]


ND = {"weight": [blank(INT8, (2, K, N))]}
TRANSPOSED = (K * N, 1, K)
CASES = {
    "first form": (A2, "WeightNZ", first(per_token()), OK),
    "first form on 950": (A5, "WeightNZ", first(per_token()), RUNTIME, "Ascend910B"),
    "null scale": (A2, "WeightNZ", first(per_token()) | {"xScale": None}, NULLPTR, "xScale"),
    "null member": (A2, "WeightNzV2", listed() | {"weight": [nz(INT8, (K, N), 32), None]}, NULLPTR, "weight[1]"),
    "empty list": (A2, "WeightNzV2", per_token() | {"weight": []}, INVALID, "weight", "empty"),
    "ND int8": (A2, "V2", per_token() | ND, INVALID, "FRACTAL_NZ"),
    "plain entry, logical view": (A2, "V2", per_token(), INVALID, "shape of weight", "(2, 4, 4, 16, 32)"),
    "storage of rank 3": (A2, "WeightNzV2", per_token() | ND, INVALID, "storage shape"),
    "bare array": (A2, "WeightNzV2", per_token() | {"weight": [np.zeros((2, K, N), np.int8)]}, INVALID, "to_nz"),
    "transposed": (
        A2,
        "WeightNzV2",
        per_token() | {"weight": [nz(INT8, (2, K, N), 32, TRANSPOSED)]},
        INVALID,
        "transposed",
    ),
    "16-bit scale in V2": (A2, "WeightNzV2", per_token() | {"weightScale": [blank(BF16, (2, N))]}, INVALID, "ACL_BF16"),
    "16-bit token scale": (A2, "WeightNZ", first(per_token()) | {"xScale": blank(FP16, (M,))}, INVALID, "xScale"),
    "scales of 3 experts": (
        A2,
        "WeightNzV2",
        per_token() | {"weightScale": [blank(FP32, (3, N))]},
        INVALID,
        "(2, 128)",
    ),
    "K of 8": (A2, "WeightNzV2", per_token(k=8), INVALID, "K", "16"),
    "K of 0": (A2, "WeightNZ", first(per_token(k=0)), INVALID, "K", "positive"),
    "K too long": (A2, "WeightNzV2", per_token(k=65536), INVALID, "65535"),
    "N at the limit": (A2, "WeightNzV2", per_token(n=10240), OK),
    "N too long": (A2, "WeightNzV2", per_token(n=10272), INVALID, "10240"),
    "N too long for the list": (A2, "WeightNzTensorList", listed(8224), INVALID, "8192"),
    "short group list": (A2, "WeightNzV2", per_token() | {"groupList": blank(INT64, (1,))}, OK),
    "long group list": (A2, "WeightNzV2", per_token() | {"groupList": blank(INT64, (3,))}, INVALID, "groupList"),
    "int32 group list": (A2, "WeightNzV2", per_token() | {"groupList": blank(INT32, (2,))}, INVALID, "groupList"),
    "pairs": (A2, "WeightNzV2", per_token() | {"groupListType": 2}, INVALID, "groupListType"),
    "smoothing": (A2, "WeightNzV2", per_token() | {"smoothScale": blank(FP32, (2,))}, INVALID, "smoothScale"),
    "ragged weights": (
        A2,
        "WeightNzV2",
        listed() | {"weight": [nz(INT8, (k, N), 32) for k in (K, 32)]},
        INVALID,
        "agree",
    ),
    "an array among the weights": (
        A2,
        "WeightNzV2",
        listed() | {"weight": [blank(INT8, (K, N), storage=(4, 4, 16, 32)), np.zeros((K, N), np.int8)]},
        INVALID,
        "to_nz",
    ),
    "too few scales": (A2, "WeightNzV2", listed() | {"weightScale": [blank(FP32, (N,))]}, INVALID, "as many"),
    "stack in the list form": (A2, "WeightNzTensorList", per_token(), INVALID, "weightScale", "rank 1"),
    "negative limit": (A2, "WeightNzTensorList", listed() | {"swigluLimit": -1.0}, INVALID, "swigluLimit", "-1"),
    "NaN limit": (A2, "WeightNzTensorList", listed() | {"swigluLimit": np.nan}, INVALID, "swigluLimit"),
    "wide output": (A2, "WeightNzV2", per_token() | {"output": blank(INT8, (M, N))}, INVALID, "output", "(6, 64)"),
    "A8W4": (A2, "V2", a8w4(), OK),
    "A8W4 without bias": (A2, "", first(a8w4()), NULLPTR, "bias"),
    "A8W4 without its matrix": (A2, "V2", a8w4() | {"weightAssistMatrix": None}, INVALID, "weightAssistMatrix"),
    "A8W4, K of 32": (A2, "V2", a8w4(32), INVALID, "64"),
    "A8W4, K too long": (A2, "V2", a8w4(20032), INVALID, "19999"),
    "A8W4, wrong mode": (A2, "V2", a8w4() | {"dequantMode": 1}, INVALID, "weightScale", "rank 3"),
    "A8W4, uneven groups": (
        A2,
        "V2",
        a8w4() | {"dequantMode": 1, "weightScale": [blank(UINT64, (2, 3, N))]},
        INVALID,
        "divide",
    ),
    "A4W4": (A2, "V2", a8w4() | {"x": blank(INT4, (M, K))}, RUNTIME, "not emulated"),
    "950": (A5, "V2", per_token() | ND, OK),
    "950, NZ to V2": (A5, "V2", per_token(), INVALID, "WeightNzV2"),
    "950, ND to NZ": (A5, "WeightNzV2", per_token() | ND, INVALID, "goes to"),
    "950, list": (A5, "WeightNzV2", listed(), RUNTIME, "not emulated"),
    "950, bias": (A5, "V2", per_token() | ND | {"bias": blank(FP32, (2, N))}, INVALID, "bias"),
    "950, short group list": (A5, "V2", per_token() | ND | {"groupList": blank(INT64, (1,))}, INVALID, "groupList"),
    "950, dequantDtype": (A5, "V2", per_token() | ND | {"dequantDtype": 2}, INVALID, "dequantDtype"),
    "950, transposed x": (A5, "V2", per_token() | ND | {"x": blank(INT8, (M, K), (1, M))}, INVALID, "transposed"),
    "950, NZ to FP8": (A5, "WeightNzV2", per_token() | {"output": blank(E4M3, (M, N // 2))}, INVALID, "output"),
    "950, NZ of 32 columns": (A5, "WeightNzV2", per_token(n=32), INVALID, "64"),
    "MX": (A5, "V2", mx(E5M2, n=2), OK),
    "MX on A2": (A2, "V2", mx(), INVALID, "dtype of x"),
    "MX, modes differ": (A5, "V2", mx() | {"quantMode": 0}, INVALID, "quantMode"),
    "MX, only the weight transposed": (
        A5,
        "V2",
        mx() | {"weight": [blank(E4M3, (2, K, N), TRANSPOSED)]},
        INVALID,
        "both",
    ),
    "MXFP8 to FP4": (A5, "V2", mx(y=E2M1), INVALID, "output"),
    "MXFP4, K of 2": (A5, "V2", mx(E2M1, E2M1, k=2), INVALID, "not be 2"),
    "MXFP4, N of 6": (A5, "V2", mx(E2M1, E2M1, n=6), INVALID, "multiple of 4"),
    "E1M2 in ND": (A5, "V2", mx(E2M1, E1M2), INVALID, "FRACTAL_NZ"),
    "MX A8W4, plain": (A5, "WeightNzV2", mx() | {"weight": [nz(E2M1, (2, K, N), 32)]}, INVALID, "transposed"),
}


@pytest.mark.parametrize("name", CASES)
def test_phase_one(name):
    chip, version, call, status, *words = CASES[name]
    with soc(chip):
        assert_refused(plan(NAME + version, *in_order(version, call)), status, *words)


def test_an_ignored_bias_warns():
    with soc(A2), pytest.warns(QuantemuWarning, match="bias is ignored"):
        assert (
            plan(NAME + "WeightNZ", *in_order("WeightNZ", first(per_token()) | {"bias": blank(FP32, (2, N))}))[0] == OK
        )


@pytest.mark.parametrize("chip", [A2, A5])
@pytest.mark.parametrize(
    ("groups", "list_type", "status"),
    [([4, 2], 0, INVALID), ([4, 3], 1, INVALID), ([-1, 2], 1, INVALID), ([0, 0], 0, OK)],
)
def test_nothing_is_written_for_a_bad_or_empty_group_list(chip, groups, list_type, status):
    call = {
        "x": np.ones((M, K), np.int8),
        "weight": [to_nz(np.ones((2, K, N), np.int8))],
        "weightScale": [np.ones((2, N), np.float32)],
        "xScale": np.ones(M, np.float32),
        "groupList": np.array(groups),
        "groupListType": list_type,
        "output": unwritten(INT8, (M, N // 2)),
        "outputScale": unwritten(FP32, (M,)),
    }
    with soc(chip):
        assert_refused(
            attempt(NAME + "WeightNzV2", *in_order("WeightNzV2", call)), status, *["groupList"] * bool(status)
        )
    assert is_unwritten(call["output"])
    assert is_unwritten(call["outputScale"])


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        (A5, {"limit": 7}, "never clamp"),
        (A5, {"version": 1}, "only on Ascend910B"),
        (A2, {"version": 3}, "version must be 1 or 2"),
        (A2, {"dequant_dtype": "bfloat16"}, "dequant_dtype"),
        (A2, {"correction": np.zeros((2, N))}, "int4 weight only"),
    ],
)
def test_numpy_refuses_an_option_that_would_do_nothing(chip, options, message):
    x, weight = np.ones((M, K), np.int8), np.ones((2, K, N), np.int8)
    with soc(chip), pytest.raises(AclnnError, match=message):
        grouped_matmul_swiglu_quant(x, weight, np.ones(M), np.ones((2, N)), [2, M], **options)

"""The grouped operator's phase 1."""

import numpy as np
import pytest
from support.grouped_calls import OPERATOR, Experts
from support.operator_calls import INVALID, NULLPTR, OK, RUNTIME, assert_refused, blank, plan

import quantemu
from quantemu import aclnn
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, FP32, INT8, INT32, INT64, UINT8

NZ, NCL = 29, 47


def arguments(m=4, k=128, n=64, e=2, dtype=E4M3, transposed=False, **changes):
    c0, pairs = 32 if dtype is E4M3 else 64, -(-k // 64)
    rows, columns = (n, k) if transposed else (k, n)
    storage = (e, -(-columns // c0), -(-rows // 16), 16, c0)
    return {
        "x": blank(dtype, (m, k)),
        "groupList": blank(INT64, (e,)),
        "weight": [blank(dtype, (e, k, n), (k * n, 1, k) if transposed else None, NZ, storage)],
        "weightScale": [blank(E8M0, (e, pairs, n, 2), (0, 2, 2 * pairs, 1) if transposed else None)],
        "bias": None,
        "xScaleOptional": blank(E8M0, (m, pairs, 2)),
        "activationType": "gelu_tanh",
        "groupListType": 0,
        "tuningConfig": None,
        "quantMode": "mx",
        "roundMode": "rint",
        "scaleAlg": 0,
        "dstTypeMax": 0.0,
        "y": blank(dtype, (m, n)),
        "yScale": blank(E8M0, (m, n // 64, 2)),
        **changes,
    }.values()


def weight(dtype=E4M3, shape=(2, 128, 64), format=NZ, storage=(2, 2, 8, 16, 32)):
    return {"weight": [blank(dtype, shape, None, format, storage)]}


@pytest.mark.parametrize(
    "changes",
    [
        {"transposed": True},
        {"quantMode": None, "roundMode": None},
        {"quantMode": "", "roundMode": ""},
        {"bias": []},
        {"bias": [blank(INT8, (0,))]},
        {"tuningConfig": [-5, 7]},
        {"dstTypeMax": -9e-7},
        {"dtype": E2M1, "scaleAlg": 2, "dstTypeMax": 12 + 1e-9},  # which is 12 as a float
        {"dtype": E1M2, "k": 4},
        {"k": 1},
        {"e": 1024},
        {"x": blank(E5M2, (4, 128), format=NCL)},
        {"m": 1, "k": 64, "x": blank(E4M3, (1, 64), (1, 1))},
    ],
    ids=str,
)
def test_legal_calls(changes):
    assert plan(OPERATOR, *arguments(**changes)) == (OK, None)


@pytest.mark.parametrize("changes", [{"m": 0}, {"n": 0}, {"e": 0}, {"m": 0, "k": 0}, {"n": 0, "k": 0}], ids=str)
def test_empty_calls_need_no_workspace_and_no_data(changes):
    size, executor, status = getattr(aclnn, f"{OPERATOR}GetWorkspaceSize")(*arguments(**changes))
    assert (size, status) == (0, OK)
    assert getattr(aclnn, OPERATOR)(None, 0, executor, None) == OK


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        *[
            ({name: None, "groupListType": 9}, NULLPTR, [f"{name} is required"])
            for name in ("x", "groupList", "weight", "weightScale", "y", "yScale", "activationType", "xScaleOptional")
        ],
        ({"weight": [None]}, NULLPTR, ["weight[0]"]),
        ({"weightScale": [None]}, NULLPTR, ["weightScale[0]"]),
        ({"weight": [], "y": None}, INVALID, ["weight", "0 tensors"]),
        ({"weightScale": [None, None], "y": None}, INVALID, ["weightScale", "2 tensors"]),
        ({"weight": blank(E4M3, (2, 128, 64))}, INVALID, ["weight must be a list"]),
        ({"activationType": "GELU_TANH", "xScaleOptional": None}, INVALID, ["activationType", "'GELU_TANH'"]),
        ({"quantMode": "MX", "xScaleOptional": None}, INVALID, ["quantMode", "'MX'"]),
        ({"quantMode": "", "xScaleOptional": None}, INVALID, ["xScaleOptional"]),
        ({"roundMode": "round"}, INVALID, ["roundMode", "'round'"]),
        ({"groupListType": 2}, INVALID, ["groupListType must be 0 or 1, got 2"]),
        ({"groupListType": "0"}, INVALID, ["groupListType", "integer"]),
        ({"scaleAlg": 2}, INVALID, ["scaleAlg must be 0 or 1"]),
        ({"dtype": E2M1, "scaleAlg": 1}, INVALID, ["scaleAlg must be 0 or 2"]),
        ({"dtype": E1M2, "scaleAlg": 2}, INVALID, ["scaleAlg must be 0 "]),
        ({"dtype": E2M1, "dstTypeMax": 6.0}, INVALID, ["dstTypeMax", "scaleAlg 0"]),
        *[
            ({"dtype": E2M1, "scaleAlg": 2, "dstTypeMax": d}, INVALID, ["dstTypeMax"])
            for d in (2e-6, 5.9, 12.1, np.nan)
        ],
        ({"bias": [blank(FP32, (2, 0))]}, INVALID, ["bias", "(2, 0)"]),
        ({"bias": [blank(FP32, (0,))] * 2}, INVALID, ["bias"]),
        ({"x": blank(INT8, (4, 128))}, INVALID, ["dtype of x", "ACL_INT8"]),
        ({"y": blank(E2M1, (4, 64))}, INVALID, ["dtype of y", "FP8 x"]),
        (weight(E5M2), INVALID, ["dtype of weight", "E5M2"]),
        ({"groupList": blank(INT32, (2,))}, INVALID, ["dtype of groupList"]),
        ({"yScale": blank(UINT8, (4, 1, 2))}, INVALID, ["dtype of yScale"]),
        (weight(format=51), INVALID, ["format of weight", "C0_32"]),
        ({"weight": [np.zeros((2, 128, 64), "float8_e4m3fn")]}, INVALID, ["weight", "to_nz"]),
        ({"groupList": blank(INT64, (2,), format=4)}, INVALID, ["format of groupList"]),
        ({"yScale": blank(E8M0, (4, 1, 2), format=50)}, INVALID, ["format of yScale"]),
        ({"weightScale": [blank(E8M0, (2, 2, 64, 2), (256, 2, 4, 1))]}, INVALID, ["both be transposed"]),
        ({"transposed": True, "weightScale": [blank(E8M0, (2, 2, 64, 2))]}, INVALID, ["both be transposed"]),
        ({"x": blank(E4M3, (4, 128), (1, 4))}, INVALID, ["x must not be transposed"]),
        ({"m": 1, "x": blank(E4M3, (1, 128), (1, 1))}, INVALID, ["x must not be transposed"]),
        ({"e": 1025}, INVALID, ["groupList", "1025"]),
        ({"k": 0}, INVALID, ["K = 0"]),
        ({"k": 0, "e": 0}, INVALID, ["K = 0"]),
        ({"n": 32, "m": 0}, INVALID, ["multiple of 64, got 32"]),
        ({"dtype": E2M1, "k": 2}, INVALID, ["not 2"]),
        ({"dtype": E2M1, "k": 65}, INVALID, ["even", "65"]),
        ({"groupList": blank(INT64, (3,))}, INVALID, ["len(groupList)", "(3, 2, 64, 2)"]),
        (weight(shape=(2, 64, 128)), INVALID, ["weight must have shape"]),
        (weight(storage=(2, 4, 4, 16, 32)), INVALID, ["storage shape (2, 2, 8, 16, 32)"]),
        (weight(storage=(16384,)), INVALID, ["storage shape"]),
        ({"xScaleOptional": blank(E8M0, (4, 4))}, INVALID, ["xScaleOptional must have rank 3"]),
        ({"y": blank(E4M3, (4, 128))}, INVALID, ["y must have shape (4, 64)"]),
        ({"yScale": blank(E8M0, (4, 2, 1))}, INVALID, ["yScale must have shape (4, 1, 2)"]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_illegal_calls(changes, status, words):
    assert_refused(plan(OPERATOR, *arguments(**changes)), status, *words)


@pytest.mark.parametrize("soc", ["A2", "A3"])
def test_other_chips_refuse_before_any_check(soc):
    with quantemu.soc(soc):
        assert_refused(plan(OPERATOR, *arguments(x=None)), RUNTIME, "Ascend950")
        with pytest.raises(quantemu.AclnnError, match="361001"):
            Experts.random([1]).through_numpy()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("counts", [0.5], "group_list"),
        ("counts", [3], "M = 1"),
        ("counts", 1, "groupList must have rank 1"),
        ("weight", np.zeros((100, 128), np.uint8), "weight must have rank 3"),
        ("x_scale", np.zeros((1, 2, 2), np.float32), "x_scale"),
        ("x", None, "x is required"),
    ],
)
def test_the_numpy_api_raises(name, value, words):
    call = Experts.random([1])
    setattr(call, name, value)
    with pytest.raises(quantemu.AclnnError, match=words):
        call.through_numpy()

"""aclnnSwiGlu, through aclnn, NumPy and torch."""

import numpy as np
import pytest
from support.operator_calls import INVALID, NULLPTR, assert_refused, blank, plan, run, unwritten
from support.quantizer_formulas import hard_rows
from support.swiglu_formulas import BFLOAT16, F32, assert_same_bits, from_hex, ftz, one_plus_exp, silu, swiglu

import quantemu
from quantemu.formats import BF16, FP16, INT32

OPERATOR = "aclnnSwiGlu"


@pytest.fixture(autouse=True, params=["Ascend910B", "Ascend950"])
def _chip(request):
    with quantemu.soc(request.param):
        yield


def test_worked_values():
    a = np.array([1, 3, -87, -89], F32)
    assert_same_bits(silu(a) * F32(3), from_hex("400C5CFE 41092BB2 84B6B697 80000000"))
    found = quantemu.swiglu(np.concatenate([a, np.full(4, 3, F32)]))
    assert_same_bits(found, from_hex("400C5CFE 41092BB1 84B6B698 80000000"))


@pytest.mark.parametrize("array_type", [np.float16, BFLOAT16, F32])
@pytest.mark.parametrize("axis", [-1, 0, 1])
@np.errstate(all="ignore")
def test_the_formula_on_hard_values(array_type, axis):
    x = hard_rows(array_type, 132)[:48].reshape(2, 24, 132)
    expected = swiglu(x, axis=axis).astype(array_type)
    if array_type is F32:
        a, b = np.split(x, 2, axis)
        expected = ftz(F32(1) / one_plus_exp(-a)) * a * b
    assert_same_bits(quantemu.swiglu(x, axis), expected)
    assert_same_bits(quantemu.swiglu(np.asfortranarray(x), axis), expected)


def test_aclnn_writes_a_strided_output(rng):
    x, wide = rng.standard_normal((6, 10)).astype(np.float16), unwritten(FP16, (3, 20))
    run(OPERATOR, x, 0, wide[:, ::2])
    assert_same_bits(wide[:, ::2], swiglu(x, axis=0).astype(np.float16))
    assert_same_bits(wide[:, 1::2], unwritten(FP16, (3, 10)))


@pytest.mark.parametrize("array_type", [np.float16, F32])
def test_repeated_calls_read_their_own_data(rng, array_type):
    batches = rng.standard_normal((4, 3, 10)).astype(array_type)
    assert_same_bits(np.stack([quantemu.swiglu(x) for x in batches]), quantemu.swiglu(batches))


def test_an_empty_x_gives_an_empty_result():
    assert quantemu.swiglu(np.zeros((0, 8), F32)).shape == (0, 4)


@pytest.mark.parametrize(
    ("x", "dim", "out", "status", "words"),
    [
        (None, -1, blank(FP16, (4, 3)), NULLPTR, ["x"]),
        (blank(INT32, (4, 6)), -1, blank(INT32, (4, 3)), INVALID, ["dtype of x", "ACL_INT32"]),
        (blank(FP16, (4, 7)), -1, blank(FP16, (4, 3)), INVALID, ["multiple of 2", "(4, 7)"]),
        (blank(FP16, (4, 6)), 2, blank(FP16, (4, 3)), INVALID, ["dim", "got 2"]),
        (blank(FP16, (4, 6)), -1, blank(BF16, (4, 3)), INVALID, ["dtype of out"]),
        (blank(FP16, (4, 6)), 0, blank(FP16, (4, 3)), INVALID, ["out", "(2, 6)"]),
    ],
    ids=["null", "dtype", "odd", "dim", "out dtype", "out shape"],
)
def test_statuses(x, dim, out, status, words):
    assert_refused(plan(OPERATOR, x, dim, out), status, *words)


def test_torch_gives_the_same_bits_and_shapes_meta_tensors(rng):
    torch, npu = pytest.importorskip("torch"), pytest.importorskip("quantemu.torch")
    x = rng.standard_normal((4, 6, 10)).astype(np.float16)
    assert_same_bits(npu.npu_swiglu(torch.from_numpy(x), 1).numpy(), swiglu(x, axis=1).astype(np.float16))
    assert npu.npu_swiglu(torch.empty(4, 64, device="meta")).shape == (4, 32)

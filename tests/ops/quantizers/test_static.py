"""aclnnAscendQuantV3 and aclnnQuantize."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.operator_calls import (
    INVALID,
    NULLPTR,
    OK,
    assert_refused,
    attempt,
    blank,
    is_unwritten,
    plan,
    run,
    unwritten,
)
from support.quantizer_formulas import F32, cast, hard_rows

import quantemu
from quantemu.formats import BF16, E2M1, E4M3, E5M2, FP16, FP32, HIF8, INT4, INT8, INT32, UINT8

INPUTS = [np.float16, ml_dtypes.bfloat16, F32]
CASTS = [(dtype, mode) for dtype in (INT8, INT4) for mode in ("round", "floor", "ceil", "trunc")]
CASTS += [(dtype, "round") for dtype in (HIF8, E5M2, E4M3)]
MANUAL_ONLY = pytest.mark.filterwarnings("ignore:this call won't deploy")


@pytest.fixture(autouse=True)
def on_950():
    with quantemu.soc("Ascend950"), np.errstate(all="ignore"):
        yield


def vector(length, array_type, size=4, seed=0):
    """Every other value is 1, which keeps the ties in x."""
    values = np.random.default_rng(seed).uniform(-size, size, length)
    values[::2] = 1
    return values.astype(array_type)


@pytest.mark.parametrize("array_type", INPUTS)
@pytest.mark.parametrize(("dtype", "mode"), CASTS)
def test_multiplying(dtype, mode, array_type):
    x, scale, offset = hard_rows(array_type, 38), vector(38, array_type), vector(38, array_type, seed=1)
    product, rounding = x.astype(F32) * scale.astype(F32), mode.replace("round", "nearest")
    assert_same_bits(quantemu.ascend_quant(x, scale, None, dtype, round_mode=mode), cast(product, dtype, rounding))
    wanted = cast(product + offset.astype(F32), dtype, rounding)
    assert_same_bits(quantemu.ascend_quant(x, scale, offset, dtype, round_mode=mode), wanted)


@pytest.mark.parametrize("array_type", INPUTS)
@pytest.mark.parametrize("dtype", [INT8, UINT8, INT32, HIF8, E5M2, E4M3])
@MANUAL_ONLY
def test_dividing(dtype, array_type):
    x, scale = hard_rows(array_type, 37), vector(37, array_type)
    scale[1] = 0
    quotient = x.astype(F32) / scale.astype(F32)
    assert_same_bits(quantemu.quantize(x, scale, None, dtype), cast(quotient, dtype))
    for zero_type, size in ((np.int8, 100), (np.int32, 2**30), (ml_dtypes.bfloat16, 3), (F32, 3)):
        zero_point = vector(37, zero_type, size, seed=1)
        assert_same_bits(quantemu.quantize(x, scale, zero_point, dtype), cast(quotient + zero_point.astype(F32), dtype))


def test_sqrt_mode_multiplies_in_each_chips_order():
    scale = np.random.default_rng(0).uniform(1, 2, 200).astype(F32)
    x = (F32(100.5) / scale / scale)[None]
    on_a2, on_950 = cast(x * scale * scale, INT8), cast(x * (scale * scale), INT8)
    assert not np.array_equal(on_a2, on_950)
    assert_same_bits(quantemu.ascend_quant(x, scale, sqrt_mode=True), on_950)
    with quantemu.soc("A2"):
        assert_same_bits(quantemu.ascend_quant(x, scale, sqrt_mode=True), on_a2)


@pytest.mark.parametrize("axis", range(-4, 4))
@MANUAL_ONLY
def test_every_axis(axis):
    x = np.random.default_rng(0).uniform(-5, 5, (2, 3, 5, 8)).astype(F32)
    scale, zero_point = vector(x.shape[axis], np.float16), np.arange(x.shape[axis], dtype=np.uint8)
    aligned = [-1 if index == axis % 4 else 1 for index in range(4)]
    wanted = cast(x / scale.reshape(aligned) + zero_point.reshape(aligned), INT8)
    assert_same_bits(quantemu.quantize(x, scale, zero_point, axis=axis), wanted)
    assert_same_bits(quantemu.quantize(x, scale.reshape(aligned), zero_point, axis=axis), wanted)
    assert_same_bits(quantemu.quantize(x, 0.5, 3, axis=axis), cast(x * 2 + 3, INT8))
    if axis % 4 >= 2:
        codes = cast(x * scale.reshape(aligned), INT4)
        assert_same_bits(quantemu.ascend_quant(x, scale, dtype="int4", axis=axis), codes)
        assert_same_bits(quantemu.ascend_quant(x, scale, dtype="int32", axis=axis), quantemu.pack_int4(codes))


def test_int32_is_packed_for_one_operator_and_whole_for_the_other():
    x, one = np.array([1, -2, 3, -4, 5, -6, 70, -80], np.float16), np.ones(1, np.float16)
    packed, whole = np.zeros(1, np.int32), np.zeros(8, np.int32)
    run("aclnnAscendQuantV3", x, one, None, False, "round", 3, -1, packed)
    run("aclnnQuantize", x, one, None, 3, 0, whole)
    assert packed.view(np.uint32)[0] == 0x87A5C3E1
    assert whole.tolist() == x.tolist()


def test_an_empty_x():
    assert quantemu.quantize(np.zeros((0, 3), F32), [1, 2, 3]).shape == (0, 3)
    run("aclnnQuantize", blank(FP32, (2, 0)), blank(FP32, (0,)), None, INT8, 1, blank(INT8, (2, 0)))


def test_hybrid_rounding_passes_phase_1_but_is_not_guessed_at():
    x, y = np.ones(4, F32), unwritten(HIF8, (4,))
    assert_refused(attempt("aclnnAscendQuantV3", x, x, None, False, "hybrid", HIF8, -1, y), 561003, "not emulated")
    assert is_unwritten(y)


def arguments(operator, **changes):
    modes = {"sqrt": False, "mode": "round"} if operator == "aclnnAscendQuantV3" else {}
    head = {"x": blank(FP16, (2, 3, 6)), "scale": blank(FP16, (6,)), "offset": None, **modes}
    return (head | {"dtype": INT8, "axis": -1, "y": blank(INT8, (2, 3, 6))} | changes).values()


FOR_BOTH = [
    ({"x": None}, NULLPTR, "x is"),
    ({"scale": None}, NULLPTR, "scale"),
    ({"y": None}, NULLPTR, "is required"),
    ({"x": blank(INT8, (2, 3, 6))}, INVALID, "dtype of x"),
    ({"x": blank(FP16, ())}, INVALID, "rank 1 to 8"),
    ({"axis": 3}, INVALID, "axis must be -3 to 2"),
    ({"scale": blank(BF16, (6,))}, INVALID, "ACL_BF16"),
    ({"scale": blank(FP16, (3,))}, INVALID, "one for each index along axis 2"),
    ({"scale": blank(FP16, (2, 3))}, INVALID, "one for each index along axis 2"),
    ({"offset": blank(BF16, (1,))}, INVALID, "as many values"),
    ({"dtype": E2M1}, INVALID, "got ACL_FLOAT4_E2M1"),
    ({"dtype": E4M3}, INVALID, "on Ascend910B"),
    ({"y": blank(UINT8, (2, 3, 6))}, INVALID, "got ACL_UINT8"),
    ({"y": blank(INT8, (6, 6))}, INVALID, "shape (2, 3, 6)"),
]


@pytest.mark.parametrize(
    ("operator", "changes", "status", "words"),
    [
        *[(operator, *case) for operator in ("aclnnAscendQuantV3", "aclnnQuantize") for case in FOR_BOTH],
        ("aclnnAscendQuantV3", {"scale": blank(FP32, (6,))}, INVALID, "for an ACL_FLOAT16 x"),
        ("aclnnAscendQuantV3", {"axis": 0, "scale": blank(FP16, (2,))}, INVALID, "last two"),
        ("aclnnAscendQuantV3", {"offset": blank(BF16, (6,))}, INVALID, "dtype of offset"),
        *[("aclnnAscendQuantV3", {"mode": mode}, INVALID, "roundMode") for mode in ("rint", "hybrid", None)],
        ("aclnnAscendQuantV3", {"dtype": UINT8}, INVALID, "dstType"),
        ("aclnnAscendQuantV3", {"dtype": INT32}, INVALID, "multiple of 8"),
        ("aclnnQuantize", {"dtype": INT4}, INVALID, "got ACL_INT4"),
        *[("aclnnQuantize", {"offset": blank(d, (6,))}, INVALID, "dtype of zeroPoints") for d in (FP16, FP32)],
    ],
)
def test_illegal_calls(operator, changes, status, words):
    with quantemu.soc("A2"):
        assert plan(operator, *arguments(operator)) == (OK, None)
        assert_refused(plan(operator, *arguments(operator, **changes)), status, words)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8])
def test_floats_have_no_directed_rounding(dtype):
    with pytest.raises(quantemu.AclnnError, match="roundMode must be 'round'"):
        quantemu.ascend_quant(np.ones(2, F32), 1, dtype=dtype, round_mode="floor")


def quantize_call(x=FP16, scales=FP32, shape=(4,), zero_points=None, axis=-1):
    zero_points = None if zero_points is None else blank(zero_points, shape)
    return "aclnnQuantize", blank(x, (2, 4)), blank(scales, shape), zero_points, INT8, axis, blank(INT8, (2, 4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "changes", [{}, {"x": BF16}, {"x": BF16, "scales": FP16}, {"shape": (1,), "axis": 7}, {"zero_points": INT32}]
)
def test_quantize_takes_what_the_vendors_code_takes(changes):
    assert plan(*quantize_call(**changes)) == (OK, None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": FP32, "scales": BF16}, "all be ACL_BF16"),
        ({"x": BF16, "scales": BF16, "zero_points": INT32}, "all be ACL_BF16"),
        ({"scales": FP16, "zero_points": BF16}, "all be ACL_BF16"),
        ({"scales": FP16, "shape": (1, 4)}, "rank 1"),
    ],
)
def test_quantize_warns_of_what_only_the_manual_allows(changes, words):
    with pytest.warns(quantemu.QuantemuWarning, match=f"won't deploy.*{words}"):
        assert plan(*quantize_call(**changes)) == (OK, None)


@pytest.mark.parametrize(
    ("changes", "words"), [({"scales": BF16}, "all be ACL_BF16"), ({"shape": (1, 4)}, "rank 1"), ({"axis": 2}, "axis")]
)
def test_quantize_refuses_what_neither_allows(changes, words):
    assert_refused(plan(*quantize_call(**changes)), INVALID, words)


@pytest.mark.filterwarnings("error")
def test_float32_scales_are_not_rounded_to_the_dtype_of_x():
    x = np.array([100], ml_dtypes.bfloat16)
    assert quantemu.quantize(x, np.array([0.001], F32), dtype="int32").tolist() == [100000]
    assert quantemu.quantize(x, 0.001, 1, dtype="int32").tolist() == [100056]  # a Python number is: to 0.00099945


def test_the_first_ascend_quant_scales_the_last_axis_on_ascend910b_only():
    x, scale, y = np.full((2, 2), 3, F32), F32([1, 2]), unwritten(INT8, (2, 2))
    with quantemu.soc("A2"):
        run("aclnnAscendQuant", x, scale, None, False, "round", INT8, y)
    assert y.tolist() == [[3, 6], [3, 6]]
    with quantemu.soc("Ascend950"):
        assert_refused(plan("aclnnAscendQuant", x, scale, None, False, "round", INT8, y), 361001, "only on Ascend910B")

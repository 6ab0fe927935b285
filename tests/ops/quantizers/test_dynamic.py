"""aclnnDynamicQuant."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_all_same, assert_same_bits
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
from quantemu import aclnn
from quantemu.formats import BF16, E2M1, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32

OUTPUTS = [("A2", INT8), ("A2", INT4), *[("Ascend950", dtype) for dtype in (INT8, INT4, HIF8, E5M2, E4M3)]]
INPUTS = [np.float16, ml_dtypes.bfloat16]
ONE = F32(1)


@np.errstate(all="ignore")
def symmetric(soc, v, dtype, axis=-1, limit=None, inverted=False):
    amax, limit = np.abs(v).max(axis, keepdims=True), F32(limit or ELEMENTS[dtype].largest)
    scale = ONE / (limit / amax) if inverted else amax * (ONE / limit)
    return cast(v * (limit / amax) if soc == "A2" else v / scale, dtype), scale.squeeze(axis)


@np.errstate(all="ignore")
def asymmetric(soc, v, dtype, axis=-1):
    high, low, limit = v.max(axis, keepdims=True), v.min(axis, keepdims=True), F32(ELEMENTS[dtype].largest)
    span = F32({INT8: 255, INT4: 15}.get(dtype, 2 * limit))
    scale = np.maximum((high - low) / span, F32(1e-12)) if soc == "A2" else np.abs(high - low) * (ONE / span)
    offset = limit - high / scale
    codes = cast((v * (ONE / scale) if soc == "A2" else v / scale) + offset, dtype)
    return codes, scale.squeeze(axis), offset.squeeze(axis)


@pytest.mark.parametrize("smoothed", [False, True])
@pytest.mark.parametrize("array_type", INPUTS)
@pytest.mark.parametrize(("soc", "dtype"), OUTPUTS)
def test_against_the_formulas(soc, dtype, array_type, smoothed):
    x = hard_rows(array_type, 70)
    smooth = np.random.default_rng(1).uniform(-2, 2, 70).astype(array_type) if smoothed else None
    with np.errstate(all="ignore"):
        v = x.astype(F32) * smooth.astype(F32) if smoothed else x.astype(F32)
    with quantemu.soc(soc):
        assert_all_same(quantemu.dynamic_quant(x, dtype, smooth_scales=smooth), symmetric(soc, v, dtype))
        assert_all_same(quantemu.dynamic_quant_asymmetric(x, dtype, smooth_scales=smooth), asymmetric(soc, v, dtype))


@pytest.mark.parametrize(("soc", "codes"), [("A2", [127, 64]), ("A3", [127, 64]), ("Ascend950", [127, 63])])
def test_the_chips_round_a_half_differently(soc, codes):
    with quantemu.soc(soc):
        y, scale = quantemu.dynamic_quant(np.array([[11, 5.5]], np.float16))
    assert (y.tolist(), scale.view(np.uint32).tolist()) == ([codes], [0x3DB162C6])


@pytest.mark.parametrize(("soc", "dtype"), OUTPUTS)
def test_rows_of_zeros_infinity_and_nan(soc, dtype):
    with quantemu.soc(soc):
        y, scale = quantemu.dynamic_quant(np.array([[0, -0.0], [np.inf, -1], [np.nan, -1]], np.float16), dtype)
    assert_same_bits(scale, np.array([0, np.inf, np.nan], F32))
    assert y.view(np.uint8).tolist() == [[0, 0], [0, 0x80 if dtype in (E4M3, E5M2) else 0], [0, 0]]


@pytest.mark.parametrize(
    ("smoothed", "plain_lengths", "inverted_lengths"),
    [(False, [15039, 15040, 15048, 16320], [15041, 16319, 16328]), (True, [10287, 10296, 12800], [10289, 12808])],
)
def test_a2_stores_the_inverted_multiplier_for_long_rows(smoothed, plain_lengths, inverted_lengths):
    tops = np.arange(1, 9, dtype=F32)[:, None] + F32(0.125)
    forms = [symmetric("A2", tops, INT8, inverted=inverted)[1] for inverted in (False, True)]
    assert not np.array_equal(*forms)
    for length in plain_lengths + inverted_lengths:
        x, smooth = np.broadcast_to(tops.astype(np.float16), (8, length)), np.ones(length) if smoothed else None
        for soc in ("A2", "Ascend950"):
            with quantemu.soc(soc):
                _, scale = quantemu.dynamic_quant(x, smooth_scales=smooth)
            assert_same_bits(scale, forms[soc == "A2" and length in inverted_lengths])


@pytest.mark.parametrize("soc", ["A2", "Ascend950"])
@pytest.mark.parametrize("ends", [[0, 0, 5, 5, 11, 12, 12], [3, 20, 30], [*[0] * 1022, 7, 12]], ids=len)
def test_groups_pick_their_smooth_scales(soc, ends):
    rng = np.random.default_rng(2)
    x, smooth = rng.standard_normal((3, 4, 16)).astype(np.float16), rng.random((len(ends), 16)).astype(np.float16)
    v = x.astype(F32) * smooth[np.searchsorted(ends, np.arange(12), side="right")].reshape(x.shape)
    with quantemu.soc(soc):
        got = quantemu.dynamic_quant(x, smooth_scales=smooth, group_index=ends)
        assert_all_same(got, symmetric(soc, v, INT8, inverted=soc == "A2"))
        got = quantemu.dynamic_quant_asymmetric(x, "int4", smooth_scales=smooth, group_index=np.array(ends))
        assert_all_same(got, asymmetric(soc, v, INT4))


@pytest.mark.parametrize(("ends", "words"), [([2, 1, 4], "1 after 2"), ([-1, 2, 4], "-1"), ([1, 2, 3], "all 4 rows")])
def test_a_bad_group_index_writes_nothing(ends, words):
    x, y, scale = np.ones((4, 8), np.float16), unwritten(INT8, (4, 8)), unwritten(FP32, (4,))
    with quantemu.soc("A2"):
        outcome = attempt("aclnnDynamicQuantV2", x, x[:3], np.array(ends, np.int32), INT8, y, scale, None)
    assert_refused(outcome, INVALID, "groupIndexOptional", words)
    assert all(map(is_unwritten, (y, scale)))


@pytest.mark.parametrize(("mode", "axis"), [("pertensor", None), ("perchannel", -2)])
def test_other_quant_modes(mode, axis):
    x = np.random.default_rng(3).standard_normal((2, 5, 6)).astype(np.float16)
    with quantemu.soc("Ascend950"):
        got = *quantemu.dynamic_quant(x, quant_mode=mode), *quantemu.dynamic_quant_asymmetric(x, quant_mode=mode)
    wanted = *symmetric("950", x.astype(F32), INT8, axis), *asymmetric("950", x.astype(F32), INT8, axis)
    assert_all_same(got, map(np.atleast_1d, wanted))


@pytest.mark.parametrize("shape", [(2, 5, 6), (70, 70)])
def test_per_channel_smoothing_runs_along_the_rows(rng, shape):
    x, smooth = rng.standard_normal(shape).astype(np.float16), rng.uniform(0.1, 9, shape[-2]).astype(np.float16)
    keywords = {"quant_mode": "perchannel", "smooth_scales": smooth}
    with quantemu.soc("Ascend950"):
        got = *quantemu.dynamic_quant(x, **keywords), *quantemu.dynamic_quant_asymmetric(x, **keywords)
    values = x.astype(F32) * smooth.astype(F32)[:, None]
    assert_all_same(got, (*symmetric("950", values, INT8, -2), *asymmetric("950", values, INT8, -2)))


def test_dst_type_max_is_hifloat8s_limit_alone():
    x = hard_rows(np.float16, 40)
    with quantemu.soc("Ascend950"):
        assert_all_same(quantemu.dynamic_quant(x, HIF8, dst_type_max=15), symmetric("", x.astype(F32), HIF8, limit=15))
        with pytest.warns(quantemu.QuantemuWarning, match="dstTypeMax = 15 is ignored"):
            assert_all_same(quantemu.dynamic_quant(x, dst_type_max=15), quantemu.dynamic_quant(x))


def test_every_version_and_4_bit_form_of_the_aclnn_api():
    x = np.array([[[1, -2, 3, -4, 5, -6, 7, -7]]], np.float16)
    words, nibbles, scale = np.zeros((1, 1, 1), np.int32), np.zeros(4, np.uint8), np.zeros((1, 1), F32)
    with quantemu.soc("Ascend950"):
        run("aclnnDynamicQuant", x, None, words, scale)
        run(
            "aclnnDynamicQuantV2",
            x,
            None,
            None,
            29,
            aclnn.aclCreateTensor(x.shape, INT4, tensorData=nibbles),
            scale,
            None,
        )
        assert words.tobytes() == nibbles.tobytes() == bytes.fromhex("E1C3A597")
        assert_same_bits(quantemu.dynamic_quant(x, np.int32)[0], words)

        wanted = quantemu.dynamic_quant_asymmetric(x)
        for operator, attributes in [("V2", ()), ("V3", (False, "pertoken")), ("V4", (False, None, 0.0))]:
            got = [np.zeros_like(array) for array in wanted]
            run(f"aclnnDynamicQuant{operator}", x, None, None, INT8, *attributes, *got)
            assert_all_same(got, wanted)

        codes = np.zeros(x.shape, np.uint8)
        run("aclnnDynamicQuantV4", x, None, None, HIF8, True, "pertoken", 56.0, codes, scale, None)
        assert_all_same((codes, scale), quantemu.dynamic_quant(x, "hifloat8", dst_type_max=56))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8)])
def test_an_empty_x_writes_nothing(shape):
    x, scale = np.zeros(shape, np.float16), unwritten(FP32, shape[:-1])
    with quantemu.soc("A2"):
        run("aclnnDynamicQuant", x, None, np.zeros(shape, np.int8), scale)
        y, new_scale = quantemu.dynamic_quant(x, "int4")
    assert is_unwritten(scale)
    assert y.shape == shape
    assert_same_bits(new_scale, np.zeros(shape[:-1], F32))


def v4_arguments(**changes):
    inputs = {"x": blank(FP16, (4, 12)), "smooth": None, "groups": None, "dstType": INT8}
    attributes = {"symmetric": True, "mode": "pertoken", "limit": 0.0}
    return (
        inputs | attributes | {"y": blank(INT8, (4, 12)), "scale": blank(FP32, (4,)), "offset": None} | changes
    ).values()


@pytest.mark.parametrize(
    ("soc", "changes", "status", "words"),
    [
        ("A2", {"x": None}, NULLPTR, "x is"),
        ("A2", {"y": None, "dstType": 99}, NULLPTR, "yOut"),
        ("A2", {"scale": None}, NULLPTR, "scaleOut"),
        ("A2", {"symmetric": False}, NULLPTR, "offsetOut"),
        ("A2", {"offset": blank(FP32, (4,))}, INVALID, "offsetOut must be None"),
        ("A2", {"symmetric": False, "offset": blank(FP32, (1,))}, INVALID, "offsetOut must have shape (4,)"),
        ("A2", {"x": blank(FP32, (4, 12))}, INVALID, "dtype of x"),
        ("A2", {"x": blank(FP16, (12,))}, INVALID, "rank 2 to 8"),
        ("A2", {"x": blank(FP16, (1,) * 9)}, INVALID, "rank 2 to 8"),
        ("A2", {"x": blank(FP16, (4, 12), format=29)}, INVALID, "format of x"),
        ("A2", {"dstType": None}, INVALID, "dstType"),
        ("A2", {"dstType": E4M3}, INVALID, "on Ascend910B"),
        ("Ascend950", {"dstType": E2M1}, INVALID, "got ACL_FLOAT4_E2M1"),
        ("Ascend950", {"dstType": E4M3}, INVALID, "dtype of yOut"),
        ("A2", {"dstType": INT32}, INVALID, "multiple of 8"),
        ("A2", {"dstType": INT4, "x": blank(FP16, (4, 11))}, INVALID, "multiple of 2"),
        ("A2", {"y": blank(INT8, (12, 4))}, INVALID, "yOut must have shape"),
        ("A2", {"scale": blank(FP32, (4, 1))}, INVALID, "scaleOut must have shape"),
        ("A2", {"smooth": blank(BF16, (12,))}, INVALID, "dtype of smoothScalesOptional"),
        ("A2", {"smooth": blank(FP16, (1, 12))}, INVALID, "(H,) = (12,)"),
        ("A2", {"smooth": blank(FP16, (12,)), "groups": blank(INT32, (2,))}, INVALID, "(2, 12)"),
        ("A2", {"smooth": blank(FP16, (1025, 12)), "groups": blank(INT32, (1025,))}, INVALID, "1025"),
        ("A2", {"smooth": blank(FP16, (2, 12)), "groups": blank(FP32, (2,))}, INVALID, "dtype of groupIndex"),
        ("A2", {"groups": blank(INT32, (2,))}, INVALID, "smoothScalesOptional, which is None"),
        ("A2", {"mode": "pertensor"}, INVALID, "quantMode must be 'pertoken' on Ascend910B"),
        ("Ascend950", {"mode": "pergroup"}, INVALID, "'pergroup'"),
        ("Ascend950", {"mode": "perchannel", "smooth": blank(FP16, (12,))}, INVALID, "rows of a matrix"),
        *[("Ascend950", {"limit": limit}, INVALID, "dstTypeMax") for limit in (-1.0, 32769.0, np.nan, "1")],
    ],
)
def test_illegal_calls(soc, changes, status, words):
    with quantemu.soc(soc):
        assert plan("aclnnDynamicQuantV4", *v4_arguments()) == (OK, None)
        assert_refused(plan("aclnnDynamicQuantV4", *v4_arguments(**changes)), status, words)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_the_group_index_may_be_any_integer_dtype(dtype):
    x, smooth = np.ones((3, 1), np.float16), [[127], [254]]
    with quantemu.soc("Ascend950"):
        _, scale = quantemu.dynamic_quant(x, smooth_scales=smooth, group_index=np.array([1, 3], dtype))
    assert scale.tolist() == [1, 2, 2]

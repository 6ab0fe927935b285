"""aclnnDynamicMxQuant."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.operator_calls import INVALID, NULLPTR, OK, RUNTIME, assert_refused, blank, plan, run, unwritten
from support.quantizer_formulas import F32, hard_rows, mx_quantize

import quantemu
from quantemu import aclnn
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, INT8, UINT8
from quantemu.ops.scale_rules import mx_rule

MODES = {"rint": "nearest", "round": "away", "floor": "floor"}
RULES = [(dtype, scale_alg, 0, "rint") for dtype in (E4M3, E5M2) for scale_alg in (0, 1)]
RULES += [(dtype, 0, 0, mode) for dtype in (E2M1, E1M2) for mode in MODES]
RULES += [(E2M1, 2, limit, "rint") for limit in (0, 6, 7, 8, 6.3, 12)] + [(E2M1, 2, 0, "floor"), (E2M1, 2, 9, "round")]


def assert_quantized(got, wanted, axis=-1):
    """`wanted` was quantized along its last axis, which is `axis` of what `got` was made from."""
    (y, scale), (codes, scales) = got, wanted
    assert_same_bits(y, np.moveaxis(codes, -1, axis))
    padded = np.pad(scales, [(0, 0)] * (scales.ndim - 1) + [(0, scales.shape[-1] % 2)])
    pairs = np.moveaxis(padded.reshape(*scales.shape[:-1], -1, 2), -2, axis % codes.ndim)
    assert_same_bits(scale, pairs.view(ml_dtypes.float8_e8m0fnu))


@pytest.mark.parametrize("array_type", [np.float16, ml_dtypes.bfloat16, F32])
@pytest.mark.parametrize(("dtype", "scale_alg", "limit", "mode"), RULES)
def test_against_the_formulas_on_both_axes(dtype, scale_alg, limit, mode, array_type):
    x = hard_rows(array_type, 70)
    x = x[len(x) % 2 :]
    for axis, given in ((-1, x), (0, x.T.copy())):
        got = quantemu.dynamic_mx_quant(
            given, dtype, axis=axis, scale_alg=scale_alg, round_mode=mode, dst_type_max=limit
        )
        assert_quantized(got, mx_quantize(x, dtype, scale_alg, limit, mode=MODES[mode], truncate=axis == -1), axis)


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
@pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [
        ((6,), 0, 32),
        ((2, 130, 4), 1, 64),
        ((3, 2100), -1, 1024),
        ((200, 2, 2), -3, 96),
        ((1, 2, 1, 33, 1, 1, 2), 3, 32),
    ],
)
def test_axes_and_block_sizes(shape, axis, block, dtype):
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    got = quantemu.dynamic_mx_quant(x, dtype, axis=axis, block_size=block)
    assert_quantized(got, mx_quantize(np.moveaxis(x, axis, -1), dtype, 0, block=block), axis)


def first_block(values, *args, **options):
    y, scale = quantemu.dynamic_mx_quant(np.pad(np.array(values, F32), (0, 32 - len(values))), *args, **options)
    return y[: len(values)], scale.view(np.uint8)[0, 0]


@pytest.mark.parametrize(
    ("amax", "scale_alg", "byte", "value"),
    [(448, 0, 127, 448), (448, 1, 127, 448), (480, 0, 127, 448), (480, 1, 128, 240)],
)
def test_known_scales(amax, scale_alg, byte, value):
    y, scale = first_block([amax], scale_alg=scale_alg)
    assert (scale, float(y[0])) == (byte, value)


@pytest.mark.parametrize(
    ("values", "scale_alg", "byte", "codes"),
    [
        ([0, -0.0], 0, 0, [0x00, 0x80]),
        ([0, -0.0], 1, 0, [0x00, 0x80]),
        ([2.0**-119, -(2.0**-120)], 0, 0, [0x00, 0x80]),
        ([2.0**-119, -(2.0**-120)], 1, 0, [0x78, 0xF0]),
        ([np.inf, -1], 0, 255, [0, 0]),
        ([-np.nan, -1], 1, 255, [0, 0]),
    ],
)
def test_scale_bytes_0_and_255(values, scale_alg, byte, codes):
    y, scale = first_block(values, scale_alg=scale_alg)
    assert (scale, y.view(np.uint8).tolist()) == (byte, codes)


def test_float32_amax_is_truncated_on_the_last_axis_only():
    x = np.full((32, 32), 6.03, F32)  # between the bfloat16 values 6 and 6.03125
    scales = [quantemu.dynamic_mx_quant(x, E2M1, axis=axis, scale_alg=2)[1].view(np.uint8)[0, 0, 0] for axis in (1, 0)]
    assert scales == [127, 128]


def test_scale_alg_2_does_not_carry_out_of_a_subnormal_product():
    assert first_block([1.5 * 2.0**-124], E2M1, scale_alg=2, dst_type_max=8)[1] == 0


def test_max_low_bound_floors_an_amax_that_is_not_zero():
    x = hard_rows(ml_dtypes.bfloat16, 64)
    got = quantemu.dynamic_mx_quant(x, scale_alg=1, max_low_bound=0.01)
    assert_quantized(got, mx_quantize(x, E4M3, 1, low_bound=0.01))
    assert [first_block([top], scale_alg=1, max_low_bound=448)[1] for top in (0, 1)] == [0, 127]


@pytest.mark.parametrize("option", [{"max_low_bound": 100.0}, {"dst_type_max": 8}])
def test_an_attribute_of_another_rule_is_ignored_with_a_warning(option):
    with pytest.warns(quantemu.QuantemuWarning, match="is ignored"):
        assert first_block([7], E2M1, **option)[1] == 127


@pytest.mark.parametrize(("version", "attributes"), [("", ()), ("V2", (0.0,)), ("V3", (0.0, 0.0))])
def test_the_aclnn_api_packs_fp4_along_the_last_axis(version, attributes):
    x = np.random.default_rng(1).standard_normal((70, 6)).astype(np.float16)
    packed, scale = np.zeros((70, 3), np.uint8), unwritten(E8M0, (2, 6, 2))
    y = aclnn.aclCreateTensor(x.shape, E1M2, tensorData=packed)
    run(f"aclnnDynamicMxQuant{version}", x, -2, None, 41, 32, 0, *attributes, y, scale)
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(x.shape)
    assert_quantized((codes, scale), mx_quantize(x.T, E1M2, 0), 0)


@pytest.mark.parametrize(("shape", "scale_shape"), [((0, 64), (0, 1, 2)), ((3, 0), (3, 0, 2))])
def test_an_empty_x(shape, scale_shape):
    y, scale = quantemu.dynamic_mx_quant(np.zeros(shape, np.float16), E2M1)
    assert (y.shape, scale.shape) == (shape, scale_shape)


def v3_arguments(dtype=E4M3, **changes):
    head = {"x": blank(FP16, (4, 64)), "axis": -1, "mode": "rint", "dstType": dtype, "block": 32, "alg": 0}
    return (
        head | {"limit": 0.0, "floor": 0.0, "y": blank(dtype, (4, 64)), "scale": blank(E8M0, (4, 1, 2))} | changes
    ).values()


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"x": None}, NULLPTR, "x is"),
        ({"y": None}, NULLPTR, "yOut"),
        ({"scale": None}, NULLPTR, "mxscaleOut"),
        ({"x": blank(INT8, (4, 64))}, INVALID, "dtype of x"),
        ({"x": blank(FP16, ())}, INVALID, "rank 1 to 7"),
        ({"x": blank(FP16, (1,) * 8)}, INVALID, "rank 1 to 7"),
        *[({"axis": axis}, INVALID, "axis must be -2 to 1") for axis in (2, -3)],
        ({"dtype": INT8}, INVALID, "dstType"),
        ({"mode": "floor"}, INVALID, "roundModeOptional must be 'rint'"),
        ({"dtype": E2M1, "mode": "ceil"}, INVALID, "'ceil'"),
        *[({"block": block}, INVALID, "blocksize") for block in (0, -32, 48, 1056)],
        ({"block": 64, "x": blank(FP32, (4, 64))}, INVALID, "for a float32 x"),
        ({"axis": 0, "x": blank(FP32, (4, 64))}, INVALID, "at least 32"),
        ({"dtype": E2M1, "alg": 2, "block": 64}, INVALID, "with scaleAlg 2"),
        *[({"dtype": dtype, "alg": alg}, INVALID, "scaleAlg") for dtype, alg in ((E5M2, 2), (E2M1, 1), (E1M2, 2))],
        ({"limit": 6.0}, INVALID, "dstTypeMax"),
        *[({"dtype": E2M1, "alg": 2, "limit": limit}, INVALID, "dstTypeMax") for limit in (5.5, 12.5, np.nan)],
        *[({"alg": 1, "floor": floor}, INVALID, "maxLowBound") for floor in (-1.0, np.nan, 1e39)],
        ({"dtype": E2M1, "axis": 0, "x": blank(FP16, (4, 63))}, INVALID, "multiple of 2"),
        ({"y": blank(E5M2, (4, 64))}, INVALID, "dtype of yOut"),
        ({"scale": blank(UINT8, (4, 1, 2))}, INVALID, "dtype of mxscaleOut"),
        ({"scale": blank(E8M0, (4, 2))}, INVALID, "mxscaleOut must have shape (4, 1, 2)"),
    ],
)
def test_illegal_calls(changes, status, words):
    assert plan("aclnnDynamicMxQuantV3", *v3_arguments()) == (OK, None)
    assert_refused(plan("aclnnDynamicMxQuantV3", *v3_arguments(**changes)), status, words)


def test_a2_has_no_mx():
    with quantemu.soc("A2"):
        assert_refused(plan("aclnnDynamicMxQuantV3", *v3_arguments()), RUNTIME, "Ascend950")
        with pytest.raises(quantemu.AclnnError, match="361001"):
            first_block([1])


@pytest.mark.parametrize(
    ("dtype", "bits"), [(aclnn.ACL_FLOAT8_E4M3FN, 0x3B124925), (aclnn.ACL_FLOAT8_E5M2, 0x37924925)]
)
def test_the_ceiling_rule_multiplies_by_these_bits(dtype, bits):
    assert np.float32(mx_rule(dtype, 1, 0.0).inverse_limit).view(np.uint32) == bits

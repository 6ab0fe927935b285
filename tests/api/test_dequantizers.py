"""The dequantize helpers."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import LAYOUTS, assert_same_bits
from support.quantizer_formulas import F32

import quantemu
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, HIF8, code_values

X = np.random.default_rng(0).standard_normal((2, 70, 136)).astype(np.float16)
# How far a value may move, as a share of the largest magnitude that shares its scale.
ERRORS = {"int8": 1 / 250, "int4": 1 / 13.9, "int32": 1 / 13.9, "float8_e4m3fn": 1 / 16, "float8_e5m2": 1 / 8}


@pytest.fixture(autouse=True)
def on_950():
    with quantemu.soc("Ascend950"):
        yield


def assert_near_x(values, bound):
    assert (values.dtype, values.shape) == (F32, X.shape)
    assert (np.abs(values - X) <= bound).all()


@pytest.mark.parametrize("quantize", [quantemu.dynamic_quant, quantemu.dynamic_quant_asymmetric])
@pytest.mark.parametrize(("mode", "axis"), [("pertoken", -1), ("perchannel", -2), ("pertensor", None)])
@pytest.mark.parametrize("dtype", ERRORS)
def test_dynamic_round_trip(dtype, mode, axis, quantize):
    values = quantemu.dynamic_dequant(*quantize(X, dtype, quant_mode=mode), quant_mode=mode)
    assert_near_x(values, np.abs(X).max(axis, keepdims=True) * ERRORS[dtype])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1, E1M2])
@pytest.mark.parametrize(("axis", "block"), [(-1, 32), (1, 32), (0, 32), (2, 64), (-2, 1024)])
def test_mx_values(dtype, axis, block):
    y, scale = quantemu.dynamic_mx_quant(X, dtype, axis=axis, block_size=block)
    index = list(np.indices(X.shape, sparse=True))
    index[axis], slot = np.divmod(index[axis] // block, 2)
    wanted = code_values(dtype)[y.view(np.uint8)] * scale.astype(F32)[(*index, slot)]
    assert_same_bits(quantemu.mx_dequant(y, scale, axis=axis, block_size=block, dtype=dtype), wanted)


def test_mx_scale_bytes_0_and_255_and_overflow():
    y, scale = np.full((1, 128), -2, ml_dtypes.float8_e4m3fn), np.array([[[0, 255], [254, 127]]], np.uint8)
    assert_same_bits(quantemu.mx_dequant(y, scale)[0, ::32], np.array([-(2.0**-126), np.nan, -np.inf, -2], F32))


@pytest.mark.parametrize("block", [(1, 128), (64, 64), (128, 256)])
@pytest.mark.parametrize("dtype", [HIF8, E4M3])
def test_block_values(dtype, block):
    y, scale = quantemu.dynamic_block_quant(X, dtype, block=block)
    wanted = code_values(dtype)[y.view(np.uint8)] * scale.repeat(block[0], 1).repeat(block[1], 2)[:, :70, :136]
    assert_same_bits(quantemu.block_dequant(y, scale, block=block, dtype=dtype), wanted)


@pytest.mark.parametrize("axis", [-1, -2])
def test_static_round_trips(axis):
    scale = np.linspace(3, 4, X.shape[axis]).astype(np.float16)
    y = quantemu.ascend_quant(X, scale, scale, axis=axis, sqrt_mode=True)
    assert_near_x(quantemu.ascend_dequant(y, scale, scale, axis=axis, sqrt_mode=True), 0.51 / 9)
    assert_near_x(quantemu.ascend_dequant(quantemu.ascend_quant(X, 1.5, dtype="int32"), 1.5), 0.51 / 1.5)
    for dtype in ("uint8", "int32"):
        step, zero_point = scale / 64, np.full(len(scale), 128, np.uint8)
        y = quantemu.quantize(X, step, zero_point, dtype, axis=axis)
        assert_near_x(quantemu.dequantize(y, step, zero_point, axis=axis), 0.51 / 16)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_value_and_inputs_stay_as_they_were(layout):
    for quantized, dequantize in [
        (quantemu.dynamic_quant_asymmetric(X, "int32"), quantemu.dynamic_dequant),
        (quantemu.dynamic_mx_quant(X, E2M1), quantemu.mx_dequant),
        (quantemu.dynamic_block_quant(X), quantemu.block_dequant),
    ]:
        before = [array.tobytes() for array in quantized]
        assert_same_bits(dequantize(*map(LAYOUTS[layout], quantized)), dequantize(*quantized))
        assert [array.tobytes() for array in quantized] == before


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)])
def test_empty_arrays(shape):
    x = np.zeros(shape, np.float16)
    assert quantemu.dynamic_dequant(*quantemu.dynamic_quant(x, "int32")).shape == shape
    assert quantemu.mx_dequant(*quantemu.dynamic_mx_quant(x)).shape == shape
    assert quantemu.dequantize(quantemu.quantize(x, 1), 1).shape == shape


@pytest.mark.parametrize(
    ("dequantize", "y", "scale", "options", "words"),
    [
        (quantemu.dynamic_dequant, np.zeros((2, 2), np.int8), [1], {}, r"scale must have shape \(2,\)"),
        (quantemu.dynamic_dequant, np.zeros((2, 2), np.uint8), [1, 1], {}, "dtype="),
        (quantemu.dynamic_dequant, np.zeros((2, 2), np.int8), [1, 1], {"quant_mode": "row"}, "quant_mode"),
        (quantemu.mx_dequant, np.zeros(64, "float8_e5m2"), np.zeros(2, np.uint8), {}, r"shape \(1, 2\)"),
        (quantemu.mx_dequant, np.zeros(64, "float8_e5m2"), np.zeros(2, np.uint8), {"block_size": 0}, "block_size"),
        (quantemu.block_dequant, np.zeros((2, 2), np.int8), [[1], [1]], {"block": (0, 128)}, "block must"),
        (quantemu.dequantize, np.zeros((2, 3), np.int8), [1, 1], {}, "along axis 1"),
        (quantemu.ascend_dequant, [1, 2], 1, {}, "y must be"),
    ],
)
def test_bad_arguments(dequantize, y, scale, options, words):
    with pytest.raises(quantemu.AclnnError, match=words):
        dequantize(y, scale, **options)

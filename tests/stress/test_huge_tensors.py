"""Tensors past 2 ** 31 elements. They are zero but for a few lines, which must come out as they do on their own."""

import ml_dtypes
import numpy as np
import pytest
from support.kernel_jobs import label

import quantemu
from quantemu import _kernels, reference
from quantemu.formats import FP32, INT4, INT8
from quantemu.jobs import CastFloat, IntegerSum, MatmulJob, Operand

pytestmark = pytest.mark.slow

LINES, LENGTH = 2**16 + 64, 2**15
MARKED = [0, 2**15, 2**16 - 1, 2**16, LINES - 1]


@pytest.fixture(autouse=True)
def _chip():
    with quantemu.soc("Ascend950"):
        yield


def huge(lines):
    array = np.zeros((LINES, *lines.shape[1:]), lines.dtype)
    array[MARKED] = lines
    return array


def assert_only_marked(found, expected):
    np.testing.assert_array_equal(found[MARKED].view(np.uint8), np.ascontiguousarray(expected).view(np.uint8))
    assert np.count_nonzero(found.view(f"u{found.itemsize}")) == np.count_nonzero(expected.view(f"u{found.itemsize}"))


def int8_product(x1, x2):
    return quantemu.quant_matmul(x1, x2, np.ones(1, np.float32), out_dtype=np.int32)


def test_activations(rng):
    x, w = rng.integers(-128, 128, (5, LENGTH), np.int8), rng.integers(-128, 128, (LENGTH, 2), np.int8)
    assert_only_marked(int8_product(huge(x), w), x.astype(np.int32) @ w)


def test_weights(rng):
    x, w = rng.integers(-128, 128, (1, LENGTH), np.int8), rng.integers(-128, 128, (5, LENGTH), np.int8)
    assert_only_marked(int8_product(x, huge(w).T)[0], w.astype(np.int32) @ x[0])


def test_output(rng):
    x, w = rng.integers(-11, 12, (5, 1), np.int8), rng.integers(-11, 12, (1, LENGTH), np.int8)
    assert_only_marked(quantemu.quant_matmul(huge(x), w, np.ones(1, np.float32), out_dtype=np.int8), x @ w)


def test_the_last_of_many_experts(rng):
    experts, k, n = 1024, 1088, 2048
    x, x_scale = quantemu.dynamic_mx_quant(rng.standard_normal((3, k), np.float32))
    last, last_scale = quantemu.dynamic_mx_quant(rng.standard_normal((1, k, n), np.float32), axis=1)
    weight, scale = np.zeros((experts, k, n), last.dtype), np.zeros((experts, k // 64, n, 2), last_scale.dtype)
    weight[-1:], scale[-1:] = last, last_scale
    found = quantemu.grouped_matmul_activation_quant(x, weight, x_scale, scale, [0] * (experts - 1) + [3])
    expected = quantemu.grouped_matmul_activation_quant(x, last, x_scale, last_scale, [3])
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


@pytest.mark.parametrize("quantizer", [quantemu.dynamic_mx_quant, quantemu.dynamic_quant], ids=label)
def test_quantizers(rng, quantizer):
    x = rng.standard_normal((5, LENGTH)).astype(ml_dtypes.bfloat16)
    for found, expected in zip(quantizer(huge(x)), quantizer(x), strict=True):
        assert_only_marked(found, expected)


@pytest.mark.parametrize(("dtype", "bits"), [(INT8, 8), (INT4, 4)], ids=label)
@pytest.mark.parametrize("k_is_inner", [True, False])
@pytest.mark.parametrize("block", [0, 32])
def test_operand_positions_past_32_bits(rng, dtype, bits, k_is_inner, block):
    data = np.zeros(2**32 + 2**16, np.uint8)
    for place in range(0, len(data), 2**25):
        data[place : place + 4096] = rng.integers(256, size=4096)
    reach = 2**32 * 8 // bits
    strides = (block, 1, block, reach) if block else (reach // 64, 1)
    b = Operand(data, dtype, bits, np.zeros(1, np.int64), k_is_inner, *strides)
    a = Operand(data, dtype, bits, np.array([reach]), True, 64, 1)
    found, expected = np.zeros((2, 1, 3, 64), np.float32)
    _kernels.matmul(MatmulJob(a, b, 3, 64, 64, IntegerSum(), (), CastFloat(FP32), found))
    reference.matmul(MatmulJob(a, b, 3, 64, 64, IntegerSum(), (), CastFloat(FP32), expected))
    assert expected.any()
    np.testing.assert_array_equal(found, expected)

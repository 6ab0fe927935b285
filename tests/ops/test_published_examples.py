"""Values that others have printed, reproduced through the quantizers and the grouped operator.

"The board" is the Ascend 950 of Ascriptor's defect report M10-040, in hicann/pypto-gym. The rest come from Huawei's
Ascend C API manual, in the asc-devkit repository: its pages on Div, precision conversion, Mmad's boundary values and
GeGLU.
"""

import ml_dtypes
import numpy as np
import pytest
from support.grouped_calls import OPERATOR, Experts
from support.operator_calls import unwritten
from support.quantizer_formulas import mx_quantize

import quantemu
from quantemu import _kernels, aclnn
from quantemu.formats import E1M2, E2M1, E4M3, E8M0, code_values
from quantemu.jobs import ConvertJob, Quantize
from quantemu.reference.activations import gelu_quotient
from quantemu.reference.run import evaluate, windows

F32 = np.float32


@pytest.fixture(autouse=True)
def on_950():
    with quantemu.soc("Ascend950"):
        yield


def test_the_boards_quotient_and_its_e5m2_byte():
    dividend, divisor = np.array([3.811924457550049], F32), np.array([0.17326943576335907], F32)
    # A divisor smaller by 2 ** 19 makes every bit of the quotient part of an integer.
    assert quantemu.quantize(dividend, divisor / 2**19, dtype="int32")[0] == 21.999982833862305 * 2**19
    assert quantemu.quantize(dividend, divisor, dtype="float8_e5m2").view(np.uint8)[0] == 77


def test_the_divide_that_keeps_subnormals():
    dividend, divisor, quotient = np.array([[0x0014440B], [0x0053E3CF], [0x3E775FBC]], np.uint32).view(F32)
    assert quantemu.quantize(dividend * F32(2**26), divisor, dtype="int32")[0] == quotient[0] * 2**26


def test_the_divide_by_a_subnormal():
    # The quotient, 0xFF15E301, is -0x95E301 * 2 ** 104, so this dividend makes an integer of all its bits.
    divisor = np.array([0x8036A794], np.uint32).view(F32)
    assert quantemu.quantize(np.array([2.0**-104], F32), divisor, dtype="int32")[0] == -0x95E301


def test_a_zero_point_rounds_to_the_nearest_float32():
    assert quantemu.quantize(np.zeros(1, F32), 1, 2**25 + 3, "int32")[0] == 2**25 + 4


def test_a_tie_between_e2m1_values_goes_to_even():
    assert quantemu.dynamic_mx_quant(np.array([2.5, 6], ml_dtypes.bfloat16), E2M1)[0][0] == 2


@pytest.mark.parametrize(("dtype", "largest"), [(E2M1, 6), (E1M2, 1.75)])
def test_the_fp4_cast_saturates_infinity_and_zeroes_nan(dtype, largest):
    # No operator lets these reach an FP4 cast, since they make the block's scale NaN, so this calls the kernel.
    packed = np.zeros((1, 1, 2), np.uint8)
    _kernels.convert(ConvertJob(np.array([[[np.inf, -np.inf, np.nan, 0]]], F32), (), Quantize(dtype), packed))
    low, high = packed[0, 0]
    assert code_values(dtype)[[low & 15, low >> 4, high & 15]].tolist() == [largest, -largest, 0]


def test_gelu_times_a_gate():
    x, gate, product = np.array(
        [
            (-0.6015625, 1.6025391, -0.263916015625),
            (1.9589844, 3.4765625, 6.640625),
            (1.9257812, 3.4316406, 6.4296875),
            (3.8769531, 3.7539062, 14.5546875),
            (0.5878906, -1.3330078, -0.5654296875),
            (2.9179688, 0.72314453, 2.107421875),
            (-1.8847656, -3.0078125, 0.1685791015625),
            (3.2304688, 0.85498047, 2.759765625),
            (2.8945312, -1.3691406, -3.95703125),
            (2.4550781, 2.6894531, 6.55859375),
            (1.3730469, -2.9101562, -3.65625),
            (-1.9248047, -3.6992188, 0.1929931640625),
            (0.7919922, -2.2734375, -1.4150390625),
            (-2.5332031, -2.859375, 0.039642333984375),
            (-2.1425781, 2.5683594, -0.087890625),
            (-2.9433594, -1.7802734, 0.007740020751953125),
        ],
        np.float16,
    ).T
    call, outputs = Experts.with_sums(x), (unwritten(E4M3, (1, 64)), unwritten(E8M0, (1, 1, 2)))
    job = next(getattr(aclnn, f"{OPERATOR}GetWorkspaceSize")(*call.arguments(*outputs))[1].plan().jobs())
    activations = gelu_quotient(evaluate(job._replace(steps=()), next(windows(job))))[:, : len(x)]
    np.testing.assert_array_equal((gate * activations[0]).astype(np.float16), product)
    wanted, _ = mx_quantize(activations.astype(ml_dtypes.bfloat16), E4M3, 0)
    np.testing.assert_array_equal(call.through_numpy(out_dtype=E4M3)[0][:, : len(x)], wanted.view(np.uint8))

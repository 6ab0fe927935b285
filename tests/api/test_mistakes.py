"""Plausible mistakes get an error that names the argument at fault, never a wrong result."""

import numpy as np
import pytest
from support.quant_matmul import A2, A5, BF16, E4M3, E8M0, F16, F32, FP4, INT4

import quantemu
from quantemu import AclnnError, NzWeight, aclnn, quant_matmul, soc

X1, X2, X = np.ones((2, 64), np.int8), np.ones((64, 8), np.int8), np.ones((2, 64), F16)
FP8, FP4_WEIGHT, ROW_SCALES = X1.astype(E4M3), X2.astype(FP4), np.ones((2, 1, 2), E8M0)
EXPERTS, EXPERT_SCALES = np.ones((1, 64, 64), E4M3), np.ones((1, 1, 64, 2), E8M0)
PACKED = np.full((2, 64), 0x22, np.uint8)


def grouped(x=FP8, weight=EXPERTS, weight_scale=EXPERT_SCALES, **keywords):
    return quantemu.grouped_matmul_activation_quant(x, weight, ROW_SCALES, weight_scale, [2], **keywords)


def fp4_groups(**keywords):
    return quant_matmul(FP8, FP4_WEIGHT, np.full((2, 8), 0.5), **{"y_scale": np.ones(8), "out_dtype": F16} | keywords)


def mx_fp4(x1):
    weight_scale = np.ones((1, 8, 2), E8M0)
    return quant_matmul(x1, FP4_WEIGHT, weight_scale, x1_scale=ROW_SCALES, x1_dtype="e2m1", out_dtype=F16)


MISTAKES = [
    # Integers that would be read as scale words.
    (A2, lambda: quant_matmul(X1, X2, np.array([2]), out_dtype=F16), "x2_scale must be floats.* 2"),
    (A5, lambda: quant_matmul(FP8, FP8.T, np.int64(-3), out_dtype=F16), "x2_scale must be floats.* -3"),
    (A2, lambda: quant_matmul(X1, X2.astype(INT4), np.arange(8), x1_scale=[1, 1], out_dtype=F16), "x2_scale .* 1"),
    (A5, lambda: fp4_groups(y_scale=np.full(8, 4)), "y_scale must be floats.* 4"),
    # Packed bytes that would be read as one code each.
    (A5, lambda: mx_fp4(PACKED), "x1 must hold one 4-bit code.* 34"),
    (A5, lambda: grouped(PACKED, EXPERTS.astype(FP4), x_dtype="e1m2"), "x must hold one 4-bit code"),
    (A5, lambda: quantemu.to_nz(PACKED, dtype="int4"), "weight must hold one 4-bit code"),
    (A5, lambda: quantemu.mx_dequant(PACKED, ROW_SCALES, dtype="e2m1"), "y must hold one 4-bit code"),
    # Numbers that the dtype they are rounded to can't hold.
    (A2, lambda: quantemu.ascend_quant(X, 1e5), "scale must hold float16 values, got 100000"),
    (A2, lambda: quantemu.quantize(X, 1e-9), "scale must hold float16 values, got 1e-09"),
    (A2, lambda: quant_matmul(X1, X2, 1e300, out_dtype=BF16), "x2_scale must hold float32 values, got 1e.300"),
    # The blame falls on the right argument.
    (A2, lambda: quant_matmul(X1, X2, 1.0, out_dtype=True), "out_dtype must be a dtype"),
    (A2, lambda: quant_matmul(X1, X2, np.ones(8, F16), out_dtype=F16), "x2Scale must be ACL_FLOAT, ACL_UINT64"),
    (A2, lambda: quant_matmul(X1, X2.astype(np.int32), np.ones(8), x1_scale=[1, 1], out_dtype=F16), "eight 4-bit"),
    (A2, lambda: quantemu.dynamic_quant(X1, smooth_scales=[1.5] * 64), "the dtype of x must be"),
    (A5, lambda: fp4_groups(out_dtype="int8"), "out must be"),
    (A5, lambda: grouped(weight_scale=EXPERT_SCALES.swapaxes(1, 2)), r"weightScale must .* \(1, 1, 64, 2\)"),
]


@pytest.mark.parametrize(("chip", "call", "message"), MISTAKES)
def test_refused(chip, call, message):
    with soc(chip), pytest.raises(AclnnError, match=message):
        call()


def test_the_legal_neighbours_of_those_mistakes_run():
    with soc(A5):
        words = quantemu.trans_quant_param(2.0, 3)
        assert words.tolist() == [1 << 46 | 3 << 37 | 0x40000000]
        for scale, value in ((words.view(np.int64), 128), (np.array([0x40000000]), 128), (np.array([0]), 0)):
            assert quant_matmul(X1, X2, scale, out_dtype=F16)[0, 0] == value
        assert mx_fp4(np.broadcast_to(np.uint8(0xF), (2, 64)))[0, 0] == -6 * 64
        assert quantemu.ascend_quant(X, np.inf)[0, 0] == 127
        assert quantemu.ascend_quant(X, 0, 1e-9)[0, 0] == 0


@pytest.mark.parametrize("bias", [[2] * 8, list(np.full(8, 2, np.int32)), [[[2] * 8]]])
def test_any_lists_of_integers_are_added_before_scaling_where_no_float_bias_is_taken(bias):
    with soc(A2):
        assert quant_matmul(X1[None], X2, 0.5, bias=bias, out_dtype=F16)[0, 0, 0] == (64 + 2) / 2


def test_integers_are_a_float_bias_where_the_mode_has_no_other():
    with soc(A5):
        y = quant_matmul(X1, X2, [[0.5]], x1_scale=np.ones((2, 1)), bias=[2] * 8, out_dtype=F16)
    assert y[0, 0] == 64 / 2 + 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("data", bytes(512)), ("shape", [16, 32]), ("shape", (512,)), ("dtype", "int8"), ("transposed", None), ("c0", 0)],
)
def test_wrapping_nz_bytes(name, value):
    fields = {"data": np.ones(512, np.uint8), "shape": (16, 32), "dtype": aclnn.ACL_INT8, "transposed": False, "c0": 32}
    assert np.array_equal(quantemu.from_nz(NzWeight(**fields)), np.ones((16, 32)))
    with pytest.raises(AclnnError, match=f"^{name} must be"):
        NzWeight(**fields | {name: value})


def test_old_entries_name_a_wrong_type_as_their_signature_does():
    with soc(A2):
        aclnn.aclnnQuantMatmulV4GetWorkspaceSize(X1, X2, np.ones(8, F32), None, [1.0], None, False, False, X)
    assert "pertokenScaleOptional must be an aclTensor" in aclnn.aclGetRecentErrMsg()


@pytest.mark.parametrize("chip", [A2, A5])
@pytest.mark.parametrize("keywords", [{"x1_scale": [1.0], "out_dtype": F16}, {"out_dtype": "bfloat16"}])
def test_python_integers_are_refused_where_a_bias_could_go_before_or_after_the_scale(chip, keywords):
    ones = np.ones((1, 32), np.int8)
    with soc(chip):
        assert quant_matmul(ones, ones.T, [0.5], bias=[1.0], **keywords).item() == 17
        assert quant_matmul(ones, ones.T, [0.5], bias=np.int32([1]), **keywords).item() == 16.5
        assert quant_matmul(ones, ones.T, [0.5], bias=[0], **keywords).item() == 16
        for bias in (1, [1], (1,)):
            with pytest.raises(AclnnError, match="bias must say which it is"):
                quant_matmul(ones, ones.T, [0.5], bias=bias, **keywords)


@pytest.mark.parametrize("scale", [np.uint64([2]), np.int64([-3]), np.uint64(2), np.int64([10**8])])
def test_plain_integers_of_either_sign_and_dtype_are_no_scale_words(scale):
    with soc(A2), pytest.raises(AclnnError, match="plain integers"):
        quant_matmul(X1, X2, scale, out_dtype=F16)

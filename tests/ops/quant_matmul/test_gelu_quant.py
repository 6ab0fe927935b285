"""aclnnQuantMatmulActivationQuantWeightNz."""

import pytest
from support.grouped_calls import Experts
from support.operator_calls import INVALID, NULLPTR, OK, RUNTIME, assert_refused, blank, plan
from support.quantizer_formulas import mx_quantize
from support.swiglu_formulas import F32, assert_outputs, block_rule

import quantemu
from quantemu.formats import E2M1, E4M3, E5M2, E8M0, ELEMENTS, FP32
from quantemu.ops.registry import OPERATORS
from quantemu.reference.activations import gelu

OPERATOR = "aclnnQuantMatmulActivationQuantWeightNz"


@pytest.mark.parametrize(("dtype", "scale_alg", "k", "n"), [(E4M3, 0, 100, 88), (E5M2, 0, 64, 7), (E5M2, 1, 33, 128)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_is_the_matmul_then_gelu_and_mx(rng, dtype, scale_alg, k, n, has_bias):
    call = Experts.random([12], k, n, dtype)
    call.x_scale[1] = 5  # blocks whose scale byte is 0, which this operator does not flush
    x, x_scale = call.x.view(ELEMENTS[dtype].array_type).reshape(2, 6, k), call.x_scale.reshape(2, 6, -1, 2)
    weight, weight_scale = call.weight[0].view(ELEMENTS[E4M3].array_type), call.weight_scale[0]
    bias = rng.standard_normal(n).astype(F32) if has_bias else None
    with quantemu.soc("Ascend950"):
        v = gelu(quantemu.quant_matmul(x, weight, weight_scale, x1_scale=x_scale, bias=bias, out_dtype=F32))
    codes, scales = mx_quantize(v, dtype, 1, grouped=True) if scale_alg else block_rule(v, dtype)
    for each in (
        weight,
        weight.copy("F"),
        weight.repeat(2, 1)[:, ::2],
        quantemu.to_nz(weight),
        quantemu.to_nz(weight.T).T,
    ):
        found = quantemu.quant_matmul_activation_quant(x, each, x_scale, weight_scale, bias=bias, scale_alg=scale_alg)
        assert_outputs(found, (codes, scales.reshape(2, 6, -1, 2)))


def legal(m=4, n=32, **changes):
    call = {
        "x1": blank(E5M2, (m, 96)),
        "x2": blank(E4M3, (96, n), None, 29, (1, 6, 16, 32)),
        "x1ScaleOptional": blank(E8M0, (m, 2, 2)),
        "x2Scale": blank(E8M0, (2, n, 2)),
        "yOut": blank(E4M3, (m, n)),
        "yScaleOut": blank(E8M0, (m, 1, 2)),
    } | changes
    return [call.get(p.name, p.default) for p in OPERATORS[OPERATOR].parameters]


CASES = {
    "legal": (legal(), OK),
    "no token scale": (legal(x1ScaleOptional=None), NULLPTR, "x1ScaleOptional"),
    "no round mode": (legal(roundMode=None), NULLPTR, "roundMode"),
    "erf": (legal(activationType="gelu_erf"), RUNTIME, "not emulated"),
    "SiLU": (legal(activationType="silu"), INVALID, "activationType"),
    "float scale": (legal(x2Scale=blank(FP32, (32,))), INVALID, "x2Scale"),
    "FP4 output": (legal(yOut=blank(E2M1, (4, 32))), INVALID, "yOut"),
    "scaleAlg": (legal(scaleAlg=2), INVALID, "scaleAlg"),
    "groupSize": (legal(groupSize=64), INVALID, "groupSize"),
    "no rows": (legal(m=0), INVALID, "empty"),
    "one column": (legal(n=1), INVALID, "1"),
    "unpaired scales": (legal(yScaleOut=blank(E8M0, (4, 2))), INVALID, "yScaleOut"),
}


@pytest.mark.parametrize("name", CASES)
def test_phase_one(name):
    arguments, status, *words = CASES[name]
    assert_refused(plan(OPERATOR, *arguments), status, *words)

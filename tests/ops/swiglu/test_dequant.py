"""aclnnDequantSwigluQuant and V2, and vllm-ascend's two kernels that are like them."""

import numpy as np
import pytest
from support.operator_calls import (
    INVALID,
    NULLPTR,
    OK,
    RUNTIME,
    assert_refused,
    attempt,
    blank,
    is_unwritten,
    plan,
    run,
    unwritten,
)
from support.quantizer_formulas import cast, hard_rows
from support.swiglu_formulas import BFLOAT16, F32, assert_outputs, assert_same_bits, block_rule, row_rule, silu, swiglu

from quantemu import AclnnError, QuantemuWarning, dequant_swiglu_quant, soc
from quantemu.api.arrays import computed
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, FP16, FP32, HIF8, INT8, INT32, INT64
from quantemu.ops.registry import OPERATORS
from quantemu.ops.swiglu.dequant import VLLM_DEQUANT_SWIGLU_QUANT
from quantemu.ops.swiglu.group_quant import VLLM_SWIGLU_GROUP_QUANT

A2, A5, V2 = "Ascend910B", "Ascend950", "aclnnDequantSwigluQuantV2"
COUNTS, WIDTH = [11, 0, -3, 20], 256
OWNERS = np.repeat([0, 3], [11, 20])
KERNELS = {"B": (A2, True), "C": (A2, False), "D": (A5, True), "D, no groups": (A5, False)}
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


class Layer:
    """Sums and their scales. With groups, the last two rows have no owner."""

    def __init__(self, rng, kernel):
        (self.chip, self.grouped), self.rule, self.rng = KERNELS[kernel], kernel[0], rng
        self.x = rng.integers(-9000, 9000, (len(OWNERS) + 2 * self.grouped, WIDTH), np.int32)
        self.x_scale = rng.uniform(0.01, 0.05, len(self.x)).astype(F32)
        self.weight_scale = self.per_group(0.01, 0.05, WIDTH)

    def per_group(self, low, high, *shape, array_type=F32):
        return self.rng.uniform(low, high, (len(COUNTS) if self.grouped else 1, *shape)).astype(array_type)

    def by_row(self, values):
        return values[OWNERS * self.grouped].reshape(len(OWNERS), -1)

    def t(self, integer_bias=0):
        sums = (self.x[: len(OWNERS)] + integer_bias).astype(F32)
        return sums * self.by_row(self.weight_scale) * self.x_scale[: len(OWNERS), None]

    def run(self, **options):
        with soc(self.chip):
            counts = COUNTS if self.grouped else None
            return dequant_swiglu_quant(self.x, self.weight_scale, self.x_scale, group_counts=counts, **options)


@every_kernel
@pytest.mark.parametrize("bias_type", [np.int32, F32, np.float16, BFLOAT16])
def test_dynamic_with_a_bias_and_smoothing(rng, kernel, bias_type):
    layer = Layer(rng, kernel)
    size = 900 if bias_type is np.int32 else 1
    bias, smooth = layer.per_group(-size, size, WIDTH, array_type=bias_type), layer.per_group(0.5, 2, WIDTH // 2)
    layer.x[0, -1] = 2**31 - 1 if bias[0, -1] > 0 else -(2**31)  # where an integer bias wraps
    t = layer.t(layer.by_row(bias)) if bias_type is np.int32 else layer.t() + layer.by_row(bias).astype(F32)
    expected = row_rule(swiglu(t) * layer.by_row(smooth), layer.rule, INT8)
    assert_outputs(layer.run(bias=bias, quant_scale=smooth), expected)


@every_kernel
def test_a_repeated_call_reads_its_new_data(rng, kernel):
    for _ in range(4):
        layer = Layer(rng, kernel)
        bias = layer.per_group(-1, 1, WIDTH, array_type=BFLOAT16)
        expected = row_rule(swiglu(layer.t() + layer.by_row(bias).astype(F32)), layer.rule, INT8)
        assert_outputs(layer.run(bias=bias), expected)


@every_kernel
@pytest.mark.parametrize("shape", [(), (WIDTH // 2,)], ids=["one scale", "a scale for each column"])
def test_static(rng, kernel, shape):
    layer = Layer(rng, kernel)
    scale, offset = layer.per_group(0.1, 0.9, *shape), layer.per_group(-9, 9, *shape)
    scale.flat[0] = 0
    v, divisor = swiglu(layer.t()), layer.by_row(scale)
    with np.errstate(all="ignore"):
        if layer.chip == A2 and not shape:
            v = v * (F32(1) / (np.where(divisor == 0, F32(1), divisor) if layer.grouped else divisor))
        else:
            v = v / divisor
    found = layer.run(quant_mode="static", quant_scale=scale, quant_offset=offset)
    assert_outputs(found, (cast(v + layer.by_row(offset), INT8), np.zeros(0, F32)))


@pytest.mark.parametrize(("kernel", "mode"), [("B", 0), ("B", 1), ("B", 2), ("B", 3), ("C", 0), ("D", 0), ("D", 1)])
@pytest.mark.parametrize("left", [True, False])
def test_swiglu_modes(rng, kernel, mode, left):
    layer = Layer(rng, kernel)
    t = layer.t()
    a, b = (t[:, 0::2], t[:, 1::2]) if mode == 1 else np.split(t, 2, 1)[:: 1 if left else -1]
    clamped = np.clip(b, -F32(3.3), F32(3.3))
    v = silu(a) * b
    if mode == 3:
        v = np.minimum(silu(a), F32(3.3)) * clamped
    elif mode:
        v = silu(np.minimum(a, F32(3.3)), 1.702) * (clamped + F32(0.7))
    found = layer.run(swiglu_mode=mode, activate_left=left, clamp_limit=3.3, glu_bias=0.7)
    assert_outputs(found, row_rule(v, layer.rule, INT8))


@pytest.mark.parametrize(
    ("dtype", "round_mode", "mode"),
    [(dtype, None, "nearest") for dtype in (E4M3, E5M2, HIF8, E2M1, E1M2)]
    + [(E2M1, "round", "away"), (E1M2, "floor", "floor")],
)
def test_float_outputs(rng, dtype, round_mode, mode):
    layer = Layer(rng, "D")
    assert_outputs(layer.run(dtype=dtype, round_mode=round_mode), row_rule(swiglu(layer.t()), "D", dtype, mode))


@pytest.mark.parametrize(("chip", "rule"), [(A2, "C"), (A5, "D")])
@pytest.mark.parametrize("array_type", [np.float16, BFLOAT16])
def test_hard_16_bit_rows_of_rank_3(chip, rule, array_type):
    x = hard_rows(array_type, 70)[:48].reshape(4, 12, 70)
    with soc(chip):
        assert_outputs(dequant_swiglu_quant(x), row_rule(swiglu(x), rule, INT8))


@pytest.mark.parametrize("limit", [0.0, 3.0])
def test_vllm_ascends_mode_1_takes_halves_and_the_grouped_rule(rng, limit):
    layer = Layer(rng, "C")
    found = computed(
        VLLM_DEQUANT_SWIGLU_QUANT,
        x=layer.x,
        weightScaleOptional=layer.weight_scale[0],
        activationScaleOptional=layer.x_scale,
        activateLeft=True,
        quantModeOptional="dynamic",
        swigluMode=1,
        clampLimit=limit,
        gluAlpha=1.0,
        gluBias=0.0,
    )
    assert_outputs(found, row_rule(swiglu(layer.t(), limit), "B", INT8))


@pytest.mark.parametrize("array_type", [np.float16, BFLOAT16])
@pytest.mark.parametrize(("dtype", "limit", "weighted"), [(E4M3, 0.0, False), (E5M2, 2.5, True), (E4M3, 0.0, True)])
@np.errstate(all="ignore")
def test_vllm_ascends_group_quant(array_type, dtype, limit, weighted):
    x = hard_rows(array_type, 256)
    weights = np.resize(F32([0.3, 1e-38, 1e-3]), len(x)) if weighted else None
    v = swiglu(x, limit) * (weights[:, None] if weighted else F32(1))
    found = computed(VLLM_SWIGLU_GROUP_QUANT, x=x, topkWeight=weights, dstType=dtype, clampValue=limit)
    assert_outputs(found, block_rule(v.astype(array_type), dtype, flushes=False))


def test_rows_without_an_owner_and_static_scales_keep_their_bytes(rng):
    layer = Layer(rng, "B")
    y, scale, ones = unwritten(INT8, (len(layer.x), WIDTH // 2)), unwritten(FP32, (len(layer.x),)), np.ones(4, F32)
    inputs = layer.x, layer.weight_scale, layer.x_scale, None, ones, ones
    with soc(A2):
        outcome = attempt("aclnnDequantSwigluQuant", *inputs, np.array([30, 0, 0, 4]), True, None, y, scale)
        assert_refused(outcome, INVALID, "groupIndexOptional", "34")
        assert is_unwritten(y)
        run("aclnnDequantSwigluQuant", *inputs, np.array(COUNTS), True, None, y, scale)
    assert_same_bits(y[:-2], cast(swiglu(layer.t()) + F32(1), INT8))
    assert is_unwritten(y[-2:])
    assert is_unwritten(scale)


def legal(width=128, x=INT32, y=INT8, groups=(2,), **changes):
    call = {
        "x": blank(x, (6, width)),
        "weightScale": blank(FP32, (*groups, width)) if x is INT32 else None,
        "groupIndex": blank(INT64, groups) if groups else None,
        "quantMode": "dynamic",
        "dstType": y,
        "yOut": blank(y, (6, width // 2)),
        "scaleOut": blank(FP32, (6,)),
    } | changes
    return [call.get(p.name.removesuffix("Optional"), p.default) for p in OPERATORS[V2].parameters]


PAIR = blank(FP32, (2,))
STATIC = {"quantMode": "static", "quantScale": PAIR, "quantOffset": PAIR}
CASES = {
    "no weight scale": (A2, legal(weightScale=None), NULLPTR, "weightScaleOptional"),
    "static without a scale": (A5, legal(quantMode=None), NULLPTR, "quantScaleOptional"),
    "static without an offset": (A5, legal(**STATIC | {"quantOffset": None}), OK),
    "static without an offset on A2": (A2, legal(**STATIC | {"quantOffset": None}), INVALID, "quantOffsetOptional"),
    "unequal offset": (A5, legal(**STATIC | {"quantOffset": blank(FP32, (2, 64))}), INVALID, "as large as"),
    "dynamic offset": (A2, legal(quantOffset=PAIR), INVALID, "quantOffsetOptional"),
    "dynamic single scale": (A5, legal(quantScale=PAIR), INVALID, "(2, 64)"),
    "quantMode": (A5, legal(quantMode="Dynamic"), INVALID, "quantModeOptional"),
    "float16 with groups": (A2, legal(x=FP16), INVALID, "dtype of x"),
    "scale for a float x": (A5, legal(x=BF16, weightScale=blank(FP32, (2, 128))), INVALID, "must be None"),
    "scales of one group": (A5, legal(weightScale=blank(FP32, (128,))), INVALID, "(2, 128)"),
    "token scales": (A5, legal(activationScale=PAIR), INVALID, "6 rows"),
    "int32 groups": (A2, legal(groupIndex=blank(INT32, (2,))), INVALID, "groupIndexOptional"),
    "odd width": (A5, legal(7), INVALID, "multiple of 2"),
    "width of 96": (A2, legal(96), INVALID, "multiple of 64"),
    "widest": (A2, legal(10496), OK),
    "too wide": (A2, legal(10624), INVALID, "10560"),
    "too wide with everything": (A2, legal(7296, bias=blank(FP32, (2, 7296)), swigluMode=1, **STATIC), INVALID, "7232"),
    "FP8 on A2": (A2, legal(y=E4M3), INVALID, "dstType"),
    "dstType and yOut differ": (A5, legal(dstType=E4M3), INVALID, "yOut"),
    "odd FP4": (A5, legal(6, y=E2M1, yOut=blank(E2M1, (6, 4))), INVALID, "multiple of 2"),
    "HiFloat8 to even": (A5, legal(y=HIF8), INVALID, "roundModeOptional"),
    "mode 2 on 950": (A5, legal(swigluMode=2), INVALID, "swigluMode"),
    "no limit on 950": (A5, legal(clampLimit=0.0), INVALID, "clampLimit"),
    "another axis": (A5, legal(activateDim=0), RUNTIME, "not emulated"),
    "pairs": (A5, legal(groupIndex=blank(INT64, (2, 2))), RUNTIME, "not emulated"),
}


@pytest.mark.parametrize("name", CASES)
def test_phase_one(name):
    chip, arguments, status, *words = CASES[name]
    with soc(chip):
        assert_refused(plan(V2, *arguments), status, *words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (legal(groups=(), swigluMode=1), "swigluMode 1 is ignored"),
        (legal(groups=(), quantOffset=PAIR), "quantOffsetOptional is ignored"),
        (legal(x=BF16, activationScale=PAIR), "activationScaleOptional is ignored"),
        (legal(192), "wrong elements"),
    ],
    ids=["mode", "offset", "scale", "maximum"],
)
def test_a2_warns_of_what_would_surprise(arguments, message):
    with soc(A2), pytest.warns(QuantemuWarning, match=message):
        assert plan(V2, *arguments)[0] == OK


def test_numpy_refuses_a_bias_that_could_be_either_kind():
    with soc(A5), pytest.raises(AclnnError, match="bias must say which"):
        dequant_swiglu_quant(np.ones((1, 2), np.int32), [1.0, 1.0], bias=[1, 2])

"""How well each step of the arithmetic is known. Nothing here was measured on a device by this project."""

from enum import Enum
from typing import NamedTuple

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, HIF8
from quantemu.jobs import (
    BlockSum,
    CastFloat,
    ChainSum,
    CubeSum,
    IntegerSum,
    MxQuantize,
    MxRule,
    OffsetSum,
    Op,
    Quantize,
    Requantize,
    RowQuantize,
    ScaleRule,
    SplitSum,
    Step,
    Store,
    StoreInt32,
    Sum,
)


class Level(Enum):
    """The strongest kind of evidence for a step."""

    DEVICE = "device"
    DEVICE_IN_PART = "device, in part"
    DOC = "doc"
    SOURCE = "source"
    INFERRED = "inferred"

    def __str__(self) -> str:
        return self.value


LEVELS = {
    Level.DEVICE: "A third party reports a measurement on a board.",
    Level.DEVICE_IN_PART: "Some of the rule was measured by a third party; the rest is a model.",
    Level.DOC: "A vendor manual says so.",
    Level.SOURCE: "The vendor's published kernel or reference script does so.",
    Level.INFERRED: "Our own choice, where nothing public says.",
}


class Evidence(NamedTuple):
    step: str
    level: Level
    basis: str
    unknown: str


# fmt: off
EVIDENCE: dict[str, Evidence] = {
    "integer_sum": Evidence(
        "Integer sum", Level.DOC, "The matrix unit sums in int32 and saturates.",
        "Whether an overflow is clamped once, as here, or along the way."),
    "pre_shift": Evidence(
        "Scale word's pre-shift", Level.DOC, "Bit 36 of a word makes Ascend910B shift the sum first.",
        "The clamp to int16, and whether a float16 output shifts too."),
    "mx_sum": Evidence(
        "MX accumulator, `truncating`", Level.DEVICE_IN_PART,
        "Probes of a 950 by the authors of the Ascriptor simulator: blocks in rising order, and bits lost 24 places "
        "down. On a 950PR, 255 in the spare slot of the activations' scale gave NaN.",
        "Opposite signs, carries, the exact width (see `accumulator_bits`), the bias and FP4; so the last float32 "
        "bits of most sums. The spare slot of the weight's scale."),
    "float_sum": Evidence(
        "FP8 and HiFloat8 accumulator without MX scales", Level.INFERRED,
        "No rule is public, so the MX one is used. One HiFloat8 result from a 950 contradicts it: its error fits "
        "an accumulator of 19 or 20 bits.",
        "All of it, and above all the width (see `accumulator_bits`). The float16 unit appears to round instead."),
    "other_accumulator": Evidence(
        "Accumulators `fp32` and `rounded`", Level.INFERRED,
        "`fp32` is there for speed; `rounded` fits published statistics of the float16 unit.",
        "Whether the chip sums any 8-bit format this way."),
    "block_sum": Evidence(
        "Per-block scaling", Level.SOURCE, "Each chip's kernel, including where the bias goes in.",
        "Whether the compiler fuses a multiply and an add."),
    "split_sum": Evidence(
        "INT8 x INT4 by halves", Level.SOURCE, "The kernel splits activations and adds groups in float16.",
        "That the atomic float16 add rounds to nearest even."),
    "wide_split_sum": Evidence(
        "INT8 x INT4 by halves, added in float32", Level.SOURCE,
        "One grouped kernel rounds each group's sum to float16, then scales and adds in float32.",
        "Which kernel a call reaches, since that differs between CANN releases."),
    "offset_sum": Evidence(
        "INT4 groups with offsets", Level.SOURCE, "Both chips' kernels.",
        "Whether the compiler fuses a multiply and an add."),
    "chain_sum": Evidence(
        "INT4 groups in float16", Level.SOURCE,
        "Ascend910B's grouped kernel scales each group in Fixpipe, and adds the groups in float16.",
        "That the atomic float16 add rounds to nearest even."),
    "weight_cast": Evidence(
        "FP4 weight times its group scale", Level.SOURCE, "The kernel rounds to the scale's dtype, then to E4M3.",
        "The cast to E4M3 between 448 and 480."),
    "fixpipe_scale": Evidence(
        "Fixpipe's multiply", Level.DOC,
        "The scale keeps 10 fraction bits; reference scripts multiply in float32. The 36 float16 outputs that "
        "torch_npu's manual prints fit that, with rounding to nearest.",
        "Whether the chip rounds once or twice, and sums above 2^24."),
    "fixpipe_cast": Evidence(
        "Fixpipe's cast of an integer sum", Level.DEVICE_IN_PART,
        "Overflow gives the largest finite float16 on a 950, and a test written for A2 and A3 devices requires it.",
        "Negative overflow on Ascend910B (see `fixpipe_overflow`), and a NaN or infinite scale."),
    "requantize": Evidence(
        "Fixpipe's INT8 output", Level.DEVICE,
        "A 950 rounds ties to even and saturates, and on a 910B3 a float sum with an offset matched this rule.",
        "The 9-bit clamp before the offset, an odd offset, the product's width, and integer sums on Ascend910B."),
    "scale_order": Evidence(
        "Ascend910B's choice of scale order", Level.DEVICE_IN_PART,
        "On an A3 with m = 240, k = 1024 and n = 8192, all 983040 outputs compared follow the premultiplied order, "
        "as here. The threshold of 256 rows comes from the vendor's tuned tilings.",
        "Other shapes, NZ weights, and the switch above 256 rows (see `scale_order`)."),
    "vector": Evidence(
        "Float32 multiply and add", Level.DOC, "Correctly rounded on Ascend950; their order is the kernels'.",
        "Subnormals on Ascend910B, and whether the compiler fuses a pair."),
    "float_cast": Evidence(
        "Cast to float16 or bfloat16", Level.DOC, "Ties go to even, and overflow gives infinity in INF_NAN mode.",
        "Other runtime settings. The saturating mode is not emulated."),
    "integer_cast": Evidence(
        "Cast to an integer", Level.SOURCE, "The quantizers' kernels round to even and saturate.",
        "That NaN gives 0."),
    "fp8_cast": Evidence(
        "Cast to FP8", Level.DEVICE, "49152 casts to E5M2 on a 950 matched ties to even.",
        "E4M3 between 448 and 480."),
    "unsaturated_cast": Evidence(
        "Cast to an 8-bit float without saturation", Level.SOURCE,
        "Ascend950's per-token grouped SwiGLU casts so, and a NaN stays NaN.", "Which NaN it writes."),
    "hifloat8_cast": Evidence(
        "Cast to HiFloat8", Level.SOURCE, "The quantizers' kernels round ties away from zero.",
        "Nothing has been compared with a board."),
    "fp4_cast": Evidence(
        "Cast to FP4", Level.DEVICE,
        "On a 950, bfloat16 to E1M2 matched a model bit for bit, and bfloat16 to E2M1 rounds ties to even, saturates "
        "and keeps the sign of zero.",
        "Other round modes, infinity and NaN."),
    "gelu": Evidence(
        "GELU's order of steps", Level.SOURCE, "The kernel's constants and factoring, and its rounding to bfloat16.",
        "That its multiply-add rounds once."),
    "swiglu": Evidence(
        "SwiGLU's order of steps", Level.SOURCE, "Each kernel's formula, with one division and no sigmoid.",
        "That Ascend910B flushes a subnormal quotient."),
    "clamp": Evidence(
        "Clamps and ReLU", Level.SOURCE, "The kernels take a minimum or a maximum in float32.",
        "That NaN passes through, and that ReLU makes -0 into +0."),
    "quant_scale": Evidence(
        "Float32 scale of a row or block", Level.SOURCE,
        "Each kernel's own formula. Where that divides, a chip's scale may be 1 ULP off.",
        "Rows of zeros, infinities and NaN, which no kernel guards against."),
    "exp": Evidence(
        "exp", Level.DEVICE, "Within 1 ULP on a 950. Here it is correctly rounded.",
        "Which inputs are off by one; about one of GELU's output bytes in a million can move."),
    "divide": Evidence(
        "Division", Level.DEVICE,
        "Within 1 ULP. Here it is correctly rounded, but on an A3 it is not: 244 of 4096 quotients were 1 ULP off. "
        "The one quotient reported from a 950 is correctly rounded.",
        "Which inputs are off by one; up to about one of DynamicQuant's codes in 10,000 can differ by one."),
    "exact_divide": Evidence(
        "Division in Ascend950's grouped SwiGLU", Level.SOURCE, "Those kernels ask for an error of 0 ULP.",
        "That this means rounding to nearest even."),
    "mx_floor_scale": Evidence(
        "MX scale by the floor rule", Level.DEVICE_IN_PART,
        "On a 950, DynamicMxQuant from bfloat16 to E2M1 gave this rule's bytes for random data, ties, zeros and "
        "extremes.",
        "FP8 outputs, other input types, the flush at scale byte 0, infinity and NaN."),
    "mx_scale": Evidence(
        "MX scale by another rule", Level.SOURCE, "The kernels' ceiling and carry rules.",
        "Subnormal products in the ceiling rule."),
}
# fmt: on

_BY_TYPE: dict[type, str] = {
    IntegerSum: "integer_sum",
    StoreInt32: "integer_sum",
    BlockSum: "block_sum",
    OffsetSum: "offset_sum",
    Requantize: "requantize",
    ChainSum: "chain_sum",
    RowQuantize: "quant_scale",
}
_BY_OP = {
    **dict.fromkeys((Op.MULTIPLY, Op.ADD), "vector"),
    **dict.fromkeys((Op.DIVIDE, Op.DIVIDE_INTO, Op.SILU, Op.SIGMOID), "divide"),
    **dict.fromkeys((Op.MINIMUM, Op.MAXIMUM), "clamp"),
    **dict.fromkeys((Op.ROUND_FLOAT16, Op.ROUND_BFLOAT16), "float_cast"),
    Op.GATE: "swiglu",
    Op.GELU: "gelu",
}
_CASTS = {E4M3: "fp8_cast", E5M2: "fp8_cast", HIF8: "hifloat8_cast", E2M1: "fp4_cast", E1M2: "fp4_cast"}


def evidence_for(part: Sum | Step | Store | RowQuantize | MxRule) -> Evidence:
    """Return the evidence for one part of a job."""
    if isinstance(part, Step):
        key = "fixpipe_scale" if part.fixpipe else _BY_OP[part.op]
        key = "exact_divide" if part.exact_divide and key == "divide" else key
    elif isinstance(part, MxQuantize):
        return evidence_for(part.rule)
    elif isinstance(part, MxRule):
        key = "mx_floor_scale" if part.rule is ScaleRule.FLOOR else "mx_scale"
    elif isinstance(part, CubeSum):
        measured = "float_sum" if part.a_scales is None else "mx_sum"
        key = measured if part.accumulator == "truncating" else "other_accumulator"
    elif isinstance(part, SplitSum):
        key = "wide_split_sum" if part.wide else "split_sum"
    elif isinstance(part, CastFloat):
        key = "fixpipe_cast" if part.nan_to_zero else "float_cast"
    elif isinstance(part, Quantize):
        key = _CASTS.get(part.dtype, "integer_cast") if part.saturate else "unsaturated_cast"
    else:
        key = _BY_TYPE[type(part)]
    return EVIDENCE[key]

"""How well each step of the arithmetic is known. Nothing here was measured on a device by this project."""

from enum import Enum
from typing import NamedTuple

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, HIF8
from quantemu.jobs import (
    BlockSum,
    CastFloat,
    CubeSum,
    IntegerSum,
    MxQuantize,
    OffsetSum,
    Op,
    Quantize,
    Requantize,
    SplitSum,
    Step,
    Store,
    StoreInt32,
    Sum,
)


class Level(Enum):
    """The strongest kind of evidence for a step. Every report from a device is for Ascend950."""

    DEVICE = "device"
    DEVICE_IN_PART = "device, in part"
    DOC = "doc"
    SOURCE = "source"
    INFERRED = "inferred"

    def __str__(self) -> str:
        return self.value


LEVELS = {
    Level.DEVICE: "A third party reports a measurement on a board.",
    Level.DEVICE_IN_PART: "Some of the rule was measured by a third party; the rest is their model.",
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
        "Probes by the authors of the Ascriptor simulator: blocks in rising order, and bits lost 24 places down.",
        "Opposite signs, carries, the exact width, the bias and FP4; so the last float32 bits of most sums."),
    "float_sum": Evidence(
        "FP8 and HiFloat8 accumulator without MX scales", Level.INFERRED, "No rule is public, so the MX one is used.",
        "All of it. The chip's float16 unit appears to round instead."),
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
    "offset_sum": Evidence(
        "INT4 groups with offsets", Level.SOURCE, "Both chips' kernels.",
        "Whether the compiler fuses a multiply and an add."),
    "weight_cast": Evidence(
        "FP4 weight times its group scale", Level.SOURCE, "The kernel rounds to the scale's dtype, then to E4M3.",
        "The cast to E4M3 between 448 and 480."),
    "fixpipe_scale": Evidence(
        "Fixpipe's multiply", Level.DOC, "The scale keeps 10 fraction bits; reference scripts multiply in float32.",
        "Whether the chip rounds once or twice, and sums above 2^24."),
    "fixpipe_narrow": Evidence(
        "Fixpipe's narrowing of an integer sum", Level.DOC, "Overflow gives the largest finite value on Ascend950.",
        "Overflow on Ascend910B (see `fixpipe_overflow`), and a NaN or infinite scale."),
    "requantize": Evidence(
        "Fixpipe's INT8 output", Level.DEVICE, "A board rounds ties to even and saturates; two models do the rest.",
        "The 9-bit clamp before the offset, the product's width, and all of Ascend910B."),
    "scale_order": Evidence(
        "Ascend910B's choice of scale order", Level.INFERRED,
        "Both orders are in the kernels; the threshold of 256 rows comes from the vendor's tuned tilings.",
        "The choice for 128 < m <= 256, and for other core counts (see `scale_order`)."),
    "vector": Evidence(
        "Float32 multiply and add", Level.DOC, "Correctly rounded on Ascend950; their order is the kernels'.",
        "Subnormals on Ascend910B, and whether the compiler fuses a pair."),
    "narrow": Evidence(
        "Cast to float16 or bfloat16", Level.DOC, "Ties go to even, and overflow gives infinity in INF_NAN mode.",
        "Other runtime settings. The saturating mode is not emulated."),
    "integer_cast": Evidence(
        "Cast to an integer", Level.SOURCE, "The quantizers' kernels round to even and saturate.",
        "That NaN gives 0."),
    "fp8_cast": Evidence(
        "Cast to FP8", Level.DEVICE, "49152 casts to E5M2 on a board matched ties to even.",
        "E4M3 between 448 and 480."),
    "hifloat8_cast": Evidence(
        "Cast to HiFloat8", Level.SOURCE, "The quantizers' kernels round ties away from zero.",
        "Nothing has been compared with a board."),
    "fp4_cast": Evidence(
        "Cast to FP4", Level.DEVICE, "Casts from bfloat16 to E1M2 on a board matched a model bit for bit.",
        "E2M1 on a board, and the sign of zero."),
    "gelu": Evidence(
        "GELU's order of steps", Level.SOURCE, "The kernel's constants and factoring, and its rounding to bfloat16.",
        "That its multiply-add rounds once."),
    "exp": Evidence(
        "exp", Level.DEVICE, "Within 1 ULP on a board. Here it is correctly rounded.",
        "Which inputs are off by one; about one output byte in a million can move."),
    "divide": Evidence(
        "Division", Level.DEVICE, "Within 1 ULP, and one quotient from a board is correctly rounded, as all are here.",
        "Which inputs are off by one."),
    "mx_scale": Evidence(
        "Choice of an MX scale", Level.SOURCE, "The kernels' floor, ceiling and carry rules.",
        "Subnormal products in the ceiling rule."),
}
# fmt: on

_BY_TYPE: dict[type, str] = {
    IntegerSum: "integer_sum",
    StoreInt32: "integer_sum",
    BlockSum: "block_sum",
    SplitSum: "split_sum",
    OffsetSum: "offset_sum",
    Requantize: "requantize",
    MxQuantize: "mx_scale",
}
_BY_OP = {Op.DIVIDE: "divide", Op.GELU: "gelu"}
_CASTS = {E4M3: "fp8_cast", E5M2: "fp8_cast", HIF8: "hifloat8_cast", E2M1: "fp4_cast", E1M2: "fp4_cast"}


def evidence_for(part: Sum | Step | Store) -> Evidence:
    """Return the evidence for one part of a job."""
    if isinstance(part, Step):
        key = "fixpipe_scale" if part.fixpipe else _BY_OP.get(part.op, "vector")
    elif isinstance(part, CubeSum):
        measured = "float_sum" if part.a_scales is None else "mx_sum"
        key = measured if part.accumulator == "truncating" else "other_accumulator"
    elif isinstance(part, CastFloat):
        key = "fixpipe_narrow" if part.nan_to_zero else "narrow"
    elif isinstance(part, Quantize):
        key = _CASTS.get(part.dtype, "integer_cast")
    else:
        key = _BY_TYPE[type(part)]
    return EVIDENCE[key]

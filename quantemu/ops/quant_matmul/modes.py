"""Every legal mode of the quantized matmul, as the data that phase 1 checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from itertools import product
from typing import Any

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, HIF8, INT4, INT8, INT32, INT64, UINT64, DType
from quantemu.ops.operator import Mode
from quantemu.ops.quant_matmul import arithmetic
from quantemu.ops.quant_matmul.problem import Inputs, Problem

Choices = tuple[DType | None, ...]  # None stands for an absent tensor
GroupSize = tuple[int, int, int]  # gM, gN, gK

INNER_LIMIT = 65535  # on Ascend910B, for the last stored axis of x1 and x2
WORD = (UINT64, INT64)
_ABSENT: Choices = (None,)
_HALVES = (FP16, BF16)
_FLOATS = (FP16, BF16, FP32)

_INT8 = ((INT8, INT8),)
_INT4 = ((INT4, INT4),)
_FP8 = tuple(product((E4M3, E5M2), (E4M3, E5M2)))
_FLOAT8 = (*_FP8, (HIF8, HIF8))


class Scaling(Enum):
    """What one element of x2Scale covers."""

    CHANNEL = "a column, or the whole tensor"
    GROUP = "256 values along k in a column"
    BLOCK = "a 128 x 128 block"
    MX = "32 values along k in a column, in pairs"
    WEIGHT_GROUP = "32 values along k in a column"


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulMode(Mode):
    """The dtypes that select a mode, the rules on its shapes, and its arithmetic."""

    recipe: Callable[[Problem, Inputs], arithmetic.Recipe]
    pairs: tuple[tuple[DType, DType], ...]  # x1 and x2, after unpacking
    x2_scale: Choices
    out: tuple[DType, ...]
    x1_scale: Choices = _ABSENT
    x2_offset: Choices = _ABSENT
    y_scale: Choices = _ABSENT
    y_offset: Choices = _ABSENT
    bias: Choices = _ABSENT
    unread: tuple[str, ...] = ()  # inputs that the chip checks and then ignores
    scaling: Scaling = Scaling.CHANNEL
    group_sizes: tuple[GroupSize, ...] = ((0, 0, 0),)
    # How groupSize must match: "exact" as an int64, "fields" below bit 48, "infer" with 0 worked out, "k" in gK alone.
    group_rule: str = "exact"
    unbatched: bool = False  # no batch axes, and x1 is not transposed
    transpose_x2: bool | None = None  # the value that an ND x2 needs, if any
    transpose_nz: bool | None = None  # and an NZ one
    transposes_x1_beside_nz: bool = True  # on Ascend950
    any_layout: bool = False  # an ND array needn't be transposed as the rules above say
    needs_carrier: bool = False  # V5 takes the INT4 x2 only in INT32
    one_x1_scale: bool = False  # x1Scale may be per tensor
    x2_scale_row: bool = True  # the older versions let a (1, n) x2Scale through on Ascend910B
    limits_inner_axis: bool = False  # to INNER_LIMIT. WeightNz does in every mode
    k_multiple: int = 1
    n_multiple: int = 1
    nz_n_multiple: int = 1
    least_k: int = 1
    most_k: int | None = None
    changes: Mapping[Chip, Mapping[str, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        choices = ("m", "k", "n", "batch", "nz", "transpose_x1", "transpose_x2", "bias")
        by_channel = self.scaling is Scaling.CHANNEL and not self.is_a8w4
        object.__setattr__(self, "choices", (*choices, "per_tensor") if by_channel else choices)

    @property
    def is_a8w4(self) -> bool:
        return self.pairs[0] in ((INT8, INT4), (E4M3, E2M1))

    def on(self, chip: Chip) -> "MatmulMode":
        """Return the mode as `chip` has it."""
        return replace(self, **self.changes[chip], changes={}) if chip in self.changes else self


# fmt: off
MODES = (
    MatmulMode("int8-static", "INT8, scale word per channel or tensor", recipe=arithmetic.integer_words,
        pairs=_INT8, x2_scale=WORD, bias=(None, INT32), out=(FP16,), limits_inner_axis=True,
        changes={ASCEND_950: {"out": _HALVES}}),
    MatmulMode("int8-requant", "INT8 to INT8, scale word with an offset", recipe=arithmetic.integer_words,
        pairs=_INT8, x2_scale=WORD, x2_offset=(None, FP32), bias=(None, INT32), out=(INT8,), unread=("x2Offset",),
        limits_inner_axis=True),
    MatmulMode("int8-bf16", "INT8, float scale per channel or tensor", recipe=arithmetic.integer_float_scale,
        pairs=_INT8, x2_scale=(FP32, BF16), bias=(None, INT32, BF16, FP32), out=(BF16,), limits_inner_axis=True),
    MatmulMode("int8-int32", "INT8 to INT32, scale unused", recipe=arithmetic.unscaled,
        pairs=_INT8, x2_scale=(FP32, BF16), bias=(None, INT32), out=(INT32,), unread=("x2Scale",),
        limits_inner_axis=True),
    MatmulMode("pertoken-bf16", "INT8 or INT4, per token, to bfloat16", recipe=arithmetic.integer_per_token,
        pairs=_INT8 + _INT4, x1_scale=(FP32,), x2_scale=(FP32, BF16), bias=(None, INT32, BF16, FP32), out=(BF16,),
        limits_inner_axis=True),
    MatmulMode("pertoken-fp16", "INT8 or INT4, per token, to float16", recipe=arithmetic.integer_per_token,
        pairs=_INT8 + _INT4, x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, INT32, FP16, FP32), out=(FP16,),
        limits_inner_axis=True),
    MatmulMode("a4w4-static", "INT4, scale word per channel or tensor", recipe=arithmetic.integer_words,
        pairs=_INT4, x2_scale=WORD, bias=(None, INT32), out=(FP16,), limits_inner_axis=True),
    MatmulMode("a4w4-group", "INT4, per token and per group, with offsets", recipe=arithmetic.a4w4_groups,
        pairs=_INT4, x1_scale=(FP32,), x2_scale=(FP32,), x2_offset=(FP16,), out=_HALVES,
        scaling=Scaling.GROUP, group_sizes=((0, 0, 256),), group_rule="k",
        unbatched=True, transpose_x2=True, k_multiple=1024, n_multiple=256),
    MatmulMode("int8-block", "INT8, per block", recipe=arithmetic.blocks,
        pairs=_INT8, x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, FP32), out=_HALVES,
        scaling=Scaling.BLOCK, group_sizes=((1, 128, 128),), group_rule="infer",
        changes={ASCEND_910B: {"unbatched": True, "k_multiple": 512, "n_multiple": 256}}),
    MatmulMode("a8w4-channel", "INT8 x INT4, per token and per channel", (ASCEND_910B,), recipe=arithmetic.a8w4,
        pairs=((INT8, INT4),), x1_scale=(FP32,), x2_scale=WORD, y_offset=(FP32,), out=_HALVES,
        unbatched=True, needs_carrier=True, most_k=29576),
    MatmulMode("a8w4-group", "INT8 x INT4, per token and per group", (ASCEND_910B,), recipe=arithmetic.a8w4,
        pairs=((INT8, INT4),), x1_scale=(FP32,), x2_scale=WORD, y_offset=(FP32,), out=_HALVES,
        scaling=Scaling.GROUP, group_sizes=((0, 0, 256),),
        unbatched=True, needs_carrier=True, transpose_x2=False, k_multiple=256, most_k=29576),
    MatmulMode("fp8-static", "FP8 or HiFloat8, scale word per channel or tensor", (ASCEND_950,),
        recipe=arithmetic.float_words, pairs=_FLOAT8, x2_scale=WORD, bias=(None, FP32), out=_FLOATS),
    MatmulMode("fp8-dynamic", "FP8 or HiFloat8, per token or tensor, float scales", (ASCEND_950,),
        recipe=arithmetic.float_dynamic, pairs=_FLOAT8, x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, FP32),
        out=_FLOATS, one_x1_scale=True, transposes_x1_beside_nz=False),
    MatmulMode("fp8-block", "FP8 or HiFloat8, per block", (ASCEND_950,), recipe=arithmetic.blocks,
        pairs=_FLOAT8, x1_scale=(FP32,), x2_scale=(FP32,), out=_FLOATS, transposes_x1_beside_nz=False,
        scaling=Scaling.BLOCK, group_sizes=((1, 128, 128), (128, 128, 128)), group_rule="infer"),
    MatmulMode("mx", "MXFP8 or MXFP4", (ASCEND_950,), recipe=arithmetic.mx,
        pairs=(*_FP8, (E2M1, E2M1)), x1_scale=(E8M0,), x2_scale=(E8M0,), bias=(None, FP32), out=_FLOATS,
        scaling=Scaling.MX, group_sizes=((1, 1, 32),), group_rule="infer"),
    MatmulMode("mx-a8w4", "MXFP8 x MXFP4", (ASCEND_950,), recipe=arithmetic.mx_a8w4,
        pairs=((E4M3, E2M1),), x1_scale=(E8M0,), x2_scale=(E8M0,), bias=(None, *_HALVES), out=_HALVES,
        scaling=Scaling.MX, group_sizes=((0, 0, 32), (1, 1, 32)), group_rule="fields",
        unbatched=True, transpose_x2=True, transpose_nz=True, k_multiple=8, nz_n_multiple=8),
    MatmulMode("fp8-fp4-group", "FP8 x FP4, per group, with a scale word per channel", (ASCEND_950,),
        recipe=arithmetic.fp4_groups, pairs=((E4M3, E2M1),), x2_scale=_HALVES, y_scale=WORD, out=_HALVES,
        scaling=Scaling.WEIGHT_GROUP, group_sizes=((0, 0, 32), (1, 1, 32)), group_rule="fields",
        unbatched=True, transpose_x2=True, transpose_nz=False, k_multiple=32, nz_n_multiple=8, least_k=64),
)
# fmt: on

V5, WEIGHT_NZ, V4, V3 = (f"aclnnQuantMatmul{version}" for version in ("V5", "WeightNz", "V4", "V3"))
_PLAIN = ("int8-static", "int8-requant", "int8-bf16", "int8-int32")
_PER_TOKEN = (*_PLAIN, "pertoken-bf16", "pertoken-fp16")
_INTEGERS = (*_PER_TOKEN, "a4w4-static", "a4w4-group", "int8-block")
_OLDER_FLOATS = ("fp8-static", "fp8-dynamic", "mx")
_ALL_FLOATS = (*_OLDER_FLOATS, "fp8-block", "mx-a8w4", "fp8-fp4-group")
# The modes that each version takes, by chip and by whether x2 is NZ.
SUPPORTED: dict[tuple[str, Chip, bool], tuple[str, ...]] = {
    (V5, ASCEND_910B, False): (*_INTEGERS, "a8w4-channel", "a8w4-group"),
    (V5, ASCEND_910B, True): _PER_TOKEN,
    (V5, ASCEND_950, False): _INTEGERS + _ALL_FLOATS,
    (WEIGHT_NZ, ASCEND_910B, True): (*_PER_TOKEN, "a4w4-static", "a8w4-channel"),
    (WEIGHT_NZ, ASCEND_950, True): _PER_TOKEN + _ALL_FLOATS,
    (V4, ASCEND_910B, False): (*_PER_TOKEN, "a4w4-static"),
    (V4, ASCEND_910B, True): (*_PER_TOKEN, "a4w4-static"),
    (V4, ASCEND_950, False): (*_PER_TOKEN, "a4w4-static", *_OLDER_FLOATS),
    (V4, ASCEND_950, True): _PER_TOKEN + _OLDER_FLOATS,
    (V3, ASCEND_910B, False): (*_PLAIN, "a4w4-static"),
    (V3, ASCEND_910B, True): (*_PLAIN, "a4w4-static"),
    (V3, ASCEND_950, False): (*_PLAIN, "a4w4-static", "fp8-static"),
    (V3, ASCEND_950, True): (*_PLAIN, "fp8-static"),
}


def refused_dtypes(version: str, chip: Chip, nz: bool) -> tuple[DType, ...]:
    """Return the matrix dtypes that a version refuses even in the modes that it takes."""
    if nz and chip is ASCEND_950:
        return INT4, E5M2
    return (INT4,) if nz and version == V5 else ()


@cache
def modes_on(chip: Chip, modes: tuple[MatmulMode, ...] = MODES) -> tuple[MatmulMode, ...]:
    """Return the modes that `chip` has, as it has them."""
    return tuple(mode.on(chip) for mode in modes if chip in mode.chips)

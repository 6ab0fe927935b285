"""Every legal mode of the quantized matmul, as the data that phase 1 checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from itertools import product
from typing import Any

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, HIF8, INT4, INT8, INT32, INT64, UINT64, DType

Choices = tuple[DType | None, ...]  # None stands for an absent tensor
GroupSize = tuple[int, int, int]  # gM, gN, gK

INNER_LIMIT = 65535  # on Ascend910B, for the last stored axis of x1 and x2
WORD: Choices = (UINT64, INT64)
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


def pack_group_size(group_m: int, group_n: int, group_k: int) -> int:
    """Return the groupSize argument for [gM, gN, gK]."""
    return group_m << 32 | group_n << 16 | group_k


def unpack_group_size(group_size: int) -> GroupSize:
    return group_size >> 32 & 0xFFFF, group_size >> 16 & 0xFFFF, group_size & 0xFFFF


@dataclass(frozen=True, eq=False)
class Row:
    """One mode: the dtypes that select it, and the rules on its shapes."""

    number: int
    mode: str  # a short name that stays the same between releases
    title: str
    pairs: tuple[tuple[DType, DType], ...]  # x1 and x2, after unpacking
    x2_scale: Choices
    out: tuple[DType, ...]
    x1_scale: Choices = _ABSENT
    x2_offset: Choices = _ABSENT
    y_scale: Choices = _ABSENT
    y_offset: Choices = _ABSENT
    bias: Choices = _ABSENT
    chips: tuple[Chip, ...] = (ASCEND_910B, ASCEND_950)
    scaling: Scaling = Scaling.CHANNEL
    group_sizes: tuple[GroupSize, ...] = ((0, 0, 0),)
    # How groupSize must match: "exact" as an int64, "fields" below bit 48, "infer" with 0 worked out, "k" in gK alone.
    group_rule: str = "exact"
    unbatched: bool = False  # no batch axes, and x1 is not transposed
    transpose_x2: bool | None = None  # the value that an ND x2 needs, if any
    transpose_nz: bool | None = None  # and an NZ one
    k_multiple: int = 1
    n_multiple: int = 1
    nz_n_multiple: int = 1
    least_k: int = 1
    most_k: int | None = None
    changes: Mapping[Chip, Mapping[str, Any]] = field(default_factory=dict, repr=False)

    @property
    def is_a8w4(self) -> bool:
        return self.pairs[0] in ((INT8, INT4), (E4M3, E2M1))

    def on(self, chip: Chip) -> "Row":
        """Return the row as `chip` has it."""
        return replace(self, **self.changes[chip], changes={}) if chip in self.changes else self


# fmt: off
ROWS = (
    Row(1, "int8-static", "INT8, scale word per channel or tensor", _INT8,
        x2_scale=WORD, bias=(None, INT32), out=(FP16,), changes={ASCEND_950: {"out": _HALVES}}),
    Row(2, "int8-requant", "INT8 to INT8, scale word with an offset", _INT8,
        x2_scale=WORD, x2_offset=(None, FP32), bias=(None, INT32), out=(INT8,)),
    Row(3, "int8-bf16", "INT8, float scale per channel or tensor", _INT8,
        x2_scale=(FP32, BF16), bias=(None, INT32, BF16, FP32), out=(BF16,)),
    Row(4, "int8-int32", "INT8 to INT32, scale unused", _INT8,
        x2_scale=(FP32, BF16), bias=(None, INT32), out=(INT32,)),
    Row(5, "pertoken-bf16", "INT8 or INT4, per token, to bfloat16", _INT8 + _INT4,
        x1_scale=(FP32,), x2_scale=(FP32, BF16), bias=(None, INT32, BF16, FP32), out=(BF16,)),
    Row(6, "pertoken-fp16", "INT8 or INT4, per token, to float16", _INT8 + _INT4,
        x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, INT32, FP16, FP32), out=(FP16,)),
    Row(7, "a4w4-static", "INT4, scale word per channel or tensor", _INT4,
        x2_scale=WORD, bias=(None, INT32), out=(FP16,)),
    Row(8, "a4w4-group", "INT4, per token and per group, with offsets", _INT4,
        x1_scale=(FP32,), x2_scale=(FP32,), x2_offset=(FP16,), out=_HALVES,
        scaling=Scaling.GROUP, group_sizes=((0, 0, 256),), group_rule="k",
        unbatched=True, transpose_x2=True, k_multiple=1024, n_multiple=256),
    Row(9, "int8-block", "INT8, per block", _INT8,
        x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, FP32), out=_HALVES,
        scaling=Scaling.BLOCK, group_sizes=((1, 128, 128),), group_rule="infer",
        changes={ASCEND_910B: {"unbatched": True, "k_multiple": 512, "n_multiple": 256}}),
    Row(10, "a8w4-channel", "INT8 x INT4, per token and per channel", ((INT8, INT4),),
        x1_scale=(FP32,), x2_scale=WORD, y_offset=(FP32,), out=_HALVES, chips=(ASCEND_910B,),
        unbatched=True, most_k=29576),
    Row(11, "a8w4-group", "INT8 x INT4, per token and per group", ((INT8, INT4),),
        x1_scale=(FP32,), x2_scale=WORD, y_offset=(FP32,), out=_HALVES, chips=(ASCEND_910B,),
        scaling=Scaling.GROUP, group_sizes=((0, 0, 256),),
        unbatched=True, transpose_x2=False, k_multiple=256, most_k=29576),
    Row(12, "fp8-static", "FP8 or HiFloat8, scale word per channel or tensor", _FLOAT8,
        x2_scale=WORD, bias=(None, FP32), out=_FLOATS, chips=(ASCEND_950,)),
    Row(13, "fp8-dynamic", "FP8 or HiFloat8, per token or tensor, float scales", _FLOAT8,
        x1_scale=(FP32,), x2_scale=(FP32,), bias=(None, FP32), out=_FLOATS, chips=(ASCEND_950,)),
    Row(14, "fp8-block", "FP8 or HiFloat8, per block", _FLOAT8,
        x1_scale=(FP32,), x2_scale=(FP32,), out=_FLOATS, chips=(ASCEND_950,),
        scaling=Scaling.BLOCK, group_sizes=((1, 128, 128), (128, 128, 128)), group_rule="infer"),
    Row(15, "mx", "MXFP8 or MXFP4", (*_FP8, (E2M1, E2M1)),
        x1_scale=(E8M0,), x2_scale=(E8M0,), bias=(None, FP32), out=_FLOATS, chips=(ASCEND_950,),
        scaling=Scaling.MX, group_sizes=((1, 1, 32),), group_rule="infer"),
    Row(16, "mx-a8w4", "MXFP8 x MXFP4", ((E4M3, E2M1),),
        x1_scale=(E8M0,), x2_scale=(E8M0,), bias=(None, *_HALVES), out=_HALVES, chips=(ASCEND_950,),
        scaling=Scaling.MX, group_sizes=((0, 0, 32), (1, 1, 32)), group_rule="fields",
        unbatched=True, transpose_x2=True, transpose_nz=True, k_multiple=8, nz_n_multiple=8),
    Row(17, "fp8-fp4-group", "FP8 x FP4, per group, with a scale word per channel", ((E4M3, E2M1),),
        x2_scale=_HALVES, y_scale=WORD, out=_HALVES, chips=(ASCEND_950,),
        scaling=Scaling.WEIGHT_GROUP, group_sizes=((0, 0, 32), (1, 1, 32)), group_rule="fields",
        unbatched=True, transpose_x2=True, transpose_nz=False, k_multiple=32, nz_n_multiple=8, least_k=64),
)
# fmt: on


def row_numbered(number: int) -> Row:
    return ROWS[number - 1]


@cache
def rows_on(chip: Chip) -> tuple[Row, ...]:
    """Return the rows that `chip` has, as it has them."""
    return tuple(row.on(chip) for row in ROWS if chip in row.chips)

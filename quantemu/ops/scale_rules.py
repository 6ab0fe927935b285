"""The ways in which the kernels find the scale of an MX block, or of a row."""

from enum import Enum
from functools import lru_cache

import numpy as np

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, ELEMENTS, FP16, DType
from quantemu.jobs import ROUND_TO, MxRule, Op, Quantize, RowQuantize, ScaleRule
from quantemu.ops.plan import constant_step, exact_arithmetic

SCALE_ALGS: dict[DType, tuple[int, ...]] = {E4M3: (0, 1), E5M2: (0, 1), E2M1: (0, 2), E1M2: (0,)}
LOWEST_DST_TYPE_MAX, HIGHEST_DST_TYPE_MAX = 6, 12

# For each dstTypeMax that has a shortcut: what carries into a bfloat16's exponent above 1.5 or 1.75.
_CARRIES = {0.0: 0x3F, 6.0: 0x3F, 7.0: 0x1F}

# The floor rule, but a scale byte of 0 is an ordinary scale unless the block has no normal value.
BLOCK_RULE = MxRule(ScaleRule.FLOOR, flush_below=2.0**-126)


@lru_cache(256)
def mx_rule(dtype: DType, scale_alg: int, dst_type_max: float) -> MxRule:
    """Return the rule that a checked scaleAlg and dstTypeMax select."""
    if scale_alg == 0:
        return MxRule(ScaleRule.FLOOR)
    if scale_alg == 2 and dst_type_max in _CARRIES:
        return MxRule(ScaleRule.CARRY, carry=_CARRIES[dst_type_max])
    with exact_arithmetic():
        limit = np.float32(ELEMENTS[dtype].largest if scale_alg == 1 else dst_type_max)
        return MxRule(ScaleRule.CEILING, inverse_limit=float(np.reciprocal(limit)))


class RowRule(Enum):
    """How a kernel finds a row's scale from its largest magnitude and the largest code L, and then applies it."""

    MULTIPLY_VIA_FLOAT16 = "scale = amax / L; y = cast(float16(v * (1 / scale)))"
    MULTIPLY = "scale = amax / L; y = cast(v * (1 / scale))"
    DIVIDE = "scale = amax / L; y = cast(v / scale)"
    DIVIDE_WITH_INVERSE_LIMIT = "scale = amax * (1 / L); y = cast(v / scale)"
    QUOTIENT = "scale = amax * (1 / L); y = cast(v * (L / amax))"
    INVERTED_QUOTIENT = "scale = 1 / (L / amax); y = cast(v * (L / amax))"

    @lru_cache(256)
    def store(self, cast: Quantize, limit: float = 0.0) -> RowQuantize:
        """Return the store, still without an array for its scales. `limit` overrules L."""
        limit = limit or ELEMENTS[cast.dtype].largest or 0.0
        with exact_arithmetic():
            by_inverse = constant_step(Op.MULTIPLY, float(np.reciprocal(np.float32(limit))))._replace(
                name=f"1 / {limit:g}"
            )
        by_limit, into_limit, invert = map(
            constant_step, (Op.DIVIDE, Op.DIVIDE_INTO, Op.DIVIDE_INTO), (limit, limit, 1)
        )
        scale, multiplier = {
            RowRule.DIVIDE: ((by_limit,), None),
            RowRule.DIVIDE_WITH_INVERSE_LIMIT: ((by_inverse,), None),
            RowRule.QUOTIENT: ((by_inverse,), (into_limit,)),
            RowRule.INVERTED_QUOTIENT: ((into_limit, invert), (into_limit,)),
        }.get(self, ((by_limit,), (by_limit, invert)))
        rounding = (ROUND_TO[FP16],) if self is RowRule.MULTIPLY_VIA_FLOAT16 else ()
        return RowQuantize(cast, np.empty((1, 0), np.float32), scale, multiplier, rounding)

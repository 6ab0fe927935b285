"""The rule for an MX block's scale that `scaleAlg` and `dstTypeMax` select."""

from functools import lru_cache

import numpy as np

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, ELEMENTS, DType
from quantemu.jobs import MxRule, ScaleRule
from quantemu.ops.plan import exact_arithmetic

SCALE_ALGS: dict[DType, tuple[int, ...]] = {E4M3: (0, 1), E5M2: (0, 1), E2M1: (0, 2), E1M2: (0,)}
LOWEST_DST_TYPE_MAX, HIGHEST_DST_TYPE_MAX = 6, 12

# For each dstTypeMax that has a shortcut: what carries into a bfloat16's exponent above 1.5 or 1.75.
_CARRIES = {0.0: 0x3F, 6.0: 0x3F, 7.0: 0x1F}


@lru_cache(256)
def mx_rule(dtype: DType, scale_alg: int, dst_type_max: float) -> MxRule:
    """Return the rule for checked attributes."""
    if scale_alg == 0:
        return MxRule(ScaleRule.FLOOR)
    if scale_alg == 2 and dst_type_max in _CARRIES:
        return MxRule(ScaleRule.CARRY, carry=_CARRIES[dst_type_max])
    with exact_arithmetic():
        limit = np.float32(ELEMENTS[dtype].largest if scale_alg == 1 else dst_type_max)
        return MxRule(ScaleRule.CEILING, inverse_limit=float(np.reciprocal(limit)))

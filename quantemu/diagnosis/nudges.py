"""`exp` and divide as a chip may give them: one unit in the last place off."""

import numpy as np

from quantemu.jobs import Floats
from quantemu.reference.activations import Operation, exp32, gelu

NUDGES = (0, 1, -1)


def nudge(values: Floats, ulps: int) -> Floats:
    """Move each magnitude by so many steps. Zeros, infinities and NaN are exact results, and stay."""
    values = np.asarray(values, np.float32)
    moved = (values.view(np.int32) + np.int32(ulps)).view(np.float32)
    return np.where(np.isfinite(values) & (values != 0), moved, values)


def nudged_divide(ulps: int) -> Operation:
    return lambda dividend, divisor: nudge(np.divide(dividend, divisor), ulps)


def nudged_gelu(sums: Floats, exp_ulps: int, divide_ulps: int) -> Floats:
    return gelu(sums, exp=lambda u: nudge(exp32(u), exp_ulps), divide=nudged_divide(divide_ulps))

"""Exact arithmetic on float64 arrays, for results that must be rounded only once."""

import numpy as np
from numpy.typing import NDArray

from quantemu.jobs import Floats

Reals = NDArray[np.float64]


def exponent_of(values: Reals) -> NDArray[np.int32]:
    """Return floor(log2 |value|). It is arbitrary, but small, for zeros, infinities and NaN."""
    return np.asarray(np.frexp(np.where(np.isfinite(values), values, 0))[1] - 1)


def truncate(values: Reals, exponent: NDArray[np.int32]) -> Reals:
    """Truncate toward zero to a multiple of 2 ** exponent."""
    unit = np.ldexp(1.0, exponent)
    return np.asarray(np.trunc(values / unit) * unit)


@np.errstate(all="ignore")
def two_sum(x: Reals, y: Reals) -> tuple[Reals, Reals]:
    """Return x + y rounded, and what the rounding lost (Knuth). A sum that is not finite loses nothing."""
    total = x + y
    y_part = total - x
    lost = (x - (total - y_part)) + (y - y_part)
    return total, np.where(np.isfinite(total), lost, 0.0)


@np.errstate(all="ignore")
def add_to_odd(x: Reals, y: Reals) -> Reals:
    """Return x + y if that is exact, and otherwise the neighbour whose last bit is set.

    That neighbour is never a tie in a narrower format, so a second rounding gives what a single one would.
    """
    total, lost = two_sum(x, y)
    is_even = total.view(np.int64) % 2 == 0
    return np.where(is_even & (lost != 0), np.nextafter(total, np.copysign(np.inf, lost)), total)


@np.errstate(all="ignore")
def round_sum(x: Reals, y: Reals, z: Reals | None = None) -> Floats:
    """Return the exact sum of two or three terms, rounded once to float32."""
    if z is not None:
        y, lost_first = two_sum(y, z)
        x, lost_second = two_sum(x, y)
        y = add_to_odd(lost_first, lost_second)
    return add_to_odd(x, y).astype(np.float32)

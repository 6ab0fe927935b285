"""The vector unit's activations, rounding by rounding."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from quantemu.jobs import Floats
from quantemu.reference.casts import round_to
from quantemu.reference.exact import round_sum
from quantemu.reference.trace import Observer, ignore

Operation = Callable[[Floats, Floats], Floats]

# Given as bits, because the nearest float32 to 1 / 0.044715 is one unit lower than the chip's constant.
P, Q = np.array([0x41B2E930, 0xBD922279], np.uint32).view(np.float32)


@np.errstate(all="ignore")
def exp32(values: Floats) -> Floats:
    """Return the exponential, evaluated in float64 and rounded to float32."""
    return np.asarray(np.exp(values.astype(np.float64)), np.float32)


def flush(values: Floats) -> Floats:
    """Turn subnormals into zeros of the same sign."""
    return np.where(np.abs(values) < np.float32(2.0**-126), np.copysign(np.float32(0), values), values)


@np.errstate(all="ignore")
def gelu_quotient(
    c: Floats, observe: Observer = ignore, exp: Callable[[Floats], Floats] = exp32, divide: Operation = np.divide
) -> Floats:
    """Return c / (1 + exp(-1.596 * (c + 0.044715 * c ** 3))) as float32, before it is rounded to bfloat16."""
    c3 = c * c * c
    t = round_sum(float(P) * c.astype(np.float64), c3.astype(np.float64))
    u = t * Q
    e = exp(u)
    d = np.float32(1) + e
    q = flush(divide(flush(c), d))
    for name, values in {"c3": c3, "t": t, "u": u, "e": e, "d": d, "q": q}.items():
        observe(f"gelu {name}", values, None)
    return q


def gelu(
    c: Floats, observe: Observer = ignore, exp: Callable[[Floats], Floats] = exp32, divide: Operation = np.divide
) -> Floats:
    """Return GELU rounded to bfloat16, held in float32."""
    v = round_to(gelu_quotient(c, observe, exp, divide), ml_dtypes.bfloat16)
    observe("gelu v", v, None)
    return v


class ChipMath(NamedTuple):
    """The two operations that a chip may get wrong by 1 ULP. The emulator's are correctly rounded."""

    exp: Callable[[Floats], Floats] = exp32
    divide: Operation = np.divide


EXACT = ChipMath()


@np.errstate(all="ignore")
def logistic(dividend: Floats, exponent: Floats, observe: Observer = ignore, math: ChipMath = EXACT) -> Floats:
    """Return dividend / (1 + exp(exponent)), which is SiLU of t for (t, -t) and the sigmoid for (1, -t)."""
    e = math.exp(exponent)
    d = np.float32(1) + e
    for name, values in {"the exponent": exponent, "exp of that": e, "plus 1": d}.items():
        observe(name, values, None)
    return flush(math.divide(flush(dividend), d))

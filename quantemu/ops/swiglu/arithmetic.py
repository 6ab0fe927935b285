"""SwiGLU and the ways to quantize its result, rounding by rounding."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, FP16
from quantemu.jobs import ROUND_TO, MxRule, Op, Quantize, Role, RowQuantize, ScaleRule, Step
from quantemu.ops.plan import constant_step, exact_arithmetic

Steps = tuple[Step, ...]

# The floor rule, but a scale byte of 0 is an ordinary scale unless the block has no normal value.
BLOCK_RULE = MxRule(ScaleRule.FLOOR, flush_below=2.0**-126)


class Halves(Enum):
    """Which columns of a row are activated, and which stay linear."""

    LEFT = "the first half is activated"
    RIGHT = "the second half is activated"
    INTERLEAVED = "the even columns are activated"

    def columns(self, width: int) -> tuple[slice, slice]:
        if self is Halves.INTERLEAVED:
            return slice(0, None, 2), slice(1, None, 2)
        first, second = slice(width // 2), slice(width // 2, None)
        return (first, second) if self is Halves.LEFT else (second, first)


def _on_columns(steps: Steps, columns: slice) -> Steps:
    return tuple(
        [step._replace(values=step.values[..., columns]) if step.values.shape[-1:] > (1,) else step for step in steps]
    )


class SwiGlu:
    """a / (1 + exp(a * -alpha)) * (b + bias), of a row's activated half a and its linear half b.

    A limit clamps b on both sides, and a from above; with `limits_silu`, a's quotient instead.
    """

    def __init__(
        self,
        halves: Halves = Halves.LEFT,
        limit: float | None = None,
        alpha: float = 1.0,
        bias: float | None = None,
        *,
        limits_silu: bool = False,
        exact_divide: bool = False,
    ) -> None:
        self.halves = halves
        self.activated: Steps = (constant_step(Op.SILU, -alpha, Role.ACTIVATION)._replace(exact_divide=exact_divide),)
        self.linear: Steps = ()
        if limit is not None:
            highest = constant_step(Op.MINIMUM, limit, Role.ACTIVATION)
            self.activated = (*self.activated, highest) if limits_silu else (highest, *self.activated)
            self.linear = (constant_step(Op.MAXIMUM, -limit, Role.ACTIVATION), highest)
        if bias is not None:
            self.linear += (constant_step(Op.ADD, bias, Role.ACTIVATION),)

    def of(self, rows: NDArray[Any], before: Steps = ()) -> tuple[NDArray[Any], Steps]:
        """Return a ConvertJob's x and steps for (P, m, 2H) rows, which first go through the steps `before`."""
        a, b = self.halves.columns(rows.shape[2])
        linear = (*_on_columns(before, b), *self.linear)
        gate = Step("the linear half", Op.GATE, rows[..., b], role=Role.ACTIVATION, steps=linear)
        return rows[..., a], (*_on_columns(before, a), *self.activated, gate)


class RowRule(Enum):
    """How a kernel finds a row's scale from its largest magnitude and the largest code L, and then applies it."""

    MULTIPLY_VIA_FLOAT16 = "scale = amax / L; y = cast(float16(v * (1 / scale)))"
    MULTIPLY = "scale = amax / L; y = cast(v * (1 / scale))"
    DIVIDE = "scale = amax / L; y = cast(v / scale)"
    DIVIDE_WITH_INVERSE_LIMIT = "scale = amax * (1 / L); y = cast(v / scale)"

    def store(self, cast: Quantize, rounding: Steps = ()) -> RowQuantize:
        """Return the store, still without an array for its scales. `rounding` comes just before the cast."""
        limit = ELEMENTS[cast.dtype].largest or 0.0
        scale = (constant_step(Op.DIVIDE, limit),)
        if self is RowRule.DIVIDE_WITH_INVERSE_LIMIT:
            with exact_arithmetic():
                inverse = float(np.float32(1) / np.float32(limit))
            scale = (constant_step(Op.MULTIPLY, inverse)._replace(name=f"1 / {limit:g}"),)
        multiplies = self in (RowRule.MULTIPLY, RowRule.MULTIPLY_VIA_FLOAT16)
        if self is RowRule.MULTIPLY_VIA_FLOAT16:
            rounding = (ROUND_TO[FP16],)
        multiplier = (*scale, constant_step(Op.DIVIDE_INTO, 1)) if multiplies else None
        return RowQuantize(cast, np.empty((1, 0), np.float32), scale, multiplier, rounding)

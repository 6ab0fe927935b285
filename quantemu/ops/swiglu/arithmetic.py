"""SwiGLU, rounding by rounding."""

from enum import Enum
from typing import Any

from numpy.typing import NDArray

from quantemu.jobs import Op, Role, Step
from quantemu.ops.plan import constant_step

Steps = tuple[Step, ...]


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

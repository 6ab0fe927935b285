"""The float32 steps between a sum and its store."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from quantemu.jobs import Floats, Op, Step
from quantemu.reference.trace import Observer, Window, ignore

Operation = Callable[[Floats, Floats], Floats]

OPERATIONS: Mapping[Op, Operation] = {Op.MULTIPLY: np.multiply, Op.ADD: np.add, Op.DIVIDE: np.divide}


@np.errstate(all="ignore")
def apply_steps(
    values: Floats,
    steps: Iterable[Step],
    window: Window,
    observe: Observer = ignore,
    operations: Mapping[Op, Operation] = OPERATIONS,
) -> Floats:
    """Take a window's values through each step in turn."""
    for step in steps:
        operand = window.take(step.values, step.tile)
        if step.factor is not None:
            operand = operand * window.take(step.factor)
        observe(f"operand {step.name}", operand, None)
        values = operations[step.op](values, operand)
        observe(f"{step.op.name.lower()} {step.name}", values, None)
    return values

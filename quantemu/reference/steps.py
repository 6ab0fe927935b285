"""The float32 steps between a sum and its store."""

from collections.abc import Iterable, Mapping

import numpy as np

from quantemu.jobs import Floats, Op, Step
from quantemu.reference.gelu import Operation, gelu
from quantemu.reference.trace import Observer, Window, ignore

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
        if step.op is Op.GELU:
            values = gelu(values, observe)
            continue
        operand = window.take(step.values, step.tile)
        if step.factor is not None:
            operand = operand * window.take(step.factor)
        observe(f"operand {step.name}", operand, None)
        values = operations[step.op](values, operand)
        observe(f"{step.op.name.lower()} {step.name}", values, None)
    return values

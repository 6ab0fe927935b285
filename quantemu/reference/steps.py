"""The float32 steps between a sum and its store."""

from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np

from quantemu.jobs import Floats, Op, Step
from quantemu.reference.activations import EXACT, ChipMath, Operation, gelu, logistic
from quantemu.reference.casts import round_to
from quantemu.reference.trace import Observer, Window, ignore

OPERATIONS: Mapping[Op, Operation] = {
    Op.MULTIPLY: np.multiply,
    Op.GATE: np.multiply,
    Op.ADD: np.add,
    Op.DIVIDE: np.divide,
    Op.MINIMUM: lambda t, v: np.where(t >= v, v, t),
    Op.MAXIMUM: lambda t, v: np.where(t <= v, v, t),
    Op.ROUND_FLOAT16: lambda t, _: round_to(t, np.float16),
    Op.ROUND_BFLOAT16: lambda t, _: round_to(t, ml_dtypes.bfloat16),
}


@np.errstate(all="ignore")
def operate(step: Step, t: Floats, v: Floats, observe: Observer = ignore, math: ChipMath = EXACT) -> Floats:
    """Return what a step makes of values and their operands."""
    if step.exact_divide:
        math = math._replace(divide=np.divide)
    match step.op:
        case Op.DIVIDE:
            return math.divide(t, v)
        case Op.DIVIDE_INTO:
            return math.divide(v, t)
        case Op.SILU:
            return logistic(t, t * v, observe, math)
        case Op.SIGMOID:
            return logistic(np.ones_like(t), t * v, observe, math)
        case Op.GELU:
            return gelu(t, observe, *math)
    return OPERATIONS[step.op](t, v)


@np.errstate(all="ignore")
def apply_steps(
    values: Floats, steps: Iterable[Step], window: Window, observe: Observer = ignore, math: ChipMath = EXACT
) -> Floats:
    """Take a window's values through each step in turn."""
    for step in steps:
        if step.op is Op.GELU:  # it has no operand, and reports its own result
            values = operate(step, values, values, observe, math)
            continue
        operand = window.take(step.values, step.tile).astype(np.float32)
        if step.factor is not None:
            operand = operand * window.take(step.factor)
        operand = apply_steps(operand, step.steps, window, observe, math)
        observe(f"operand {step.name}", operand, None)
        values = operate(step, values, operand, observe, math)
        observe(f"{step.op.name.lower()} {step.name}", values, None)
    return values

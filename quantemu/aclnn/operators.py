"""The two phases of every operator in the registry. docs/generate.py writes their stubs."""

from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.ops.registry import OPERATORS

_FUNCTIONS = {f.__name__: f for op in OPERATORS.values() for f in (phase_one(op), phase_two(op.name))}
globals().update(_FUNCTIONS)
__all__ = [*_FUNCTIONS]

"""The values on an element's way, and the parts of that way that all operators share."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.cases.dtypes import dtype_name, is_integer
from quantemu.diagnosis.outputs import decode, hex_code
from quantemu.evidence import EVIDENCE, Evidence, evidence_for
from quantemu.formats import E8M0, DType
from quantemu.jobs import Floats, Op, Quantize, Role, Step
from quantemu.reference.steps import apply_steps
from quantemu.reference.trace import Observer, Window

_VERBS = {Op.MULTIPLY: "times", Op.ADD: "plus", Op.DIVIDE: "divided by"}
# The wording and the evidence of each value that the reference reports.
_MX_LABELS = {
    "gelu c3": ("GELU of c: c * c * c", "gelu"),
    "gelu t": ("plus c / 0.044715", "gelu"),
    "gelu u": ("times -0.0713548", "gelu"),
    "gelu e": ("exp of that", "exp"),
    "gelu d": ("plus 1", "gelu"),
    "gelu q": ("c divided by that", "divide"),
    "mx amax": ("the group's largest magnitude", "mx_scale"),
    "mx scaled": ("divided by the scale, exactly", "mx_scale"),
}


class Stage(NamedTuple):
    step: str
    value: int | float
    hex: str  # the bit pattern; or a C99 hexadecimal float, for an exact value that no float32 holds
    evidence: Evidence | None  # None for an input
    k: tuple[int, int] | None = None  # the first and last position along k, for a stage within a block or group

    @property
    def level(self) -> str:
        return "input" if self.evidence is None else str(self.evidence.level)


class Trace:
    """Collects the stages of the element in one column of a window that has a single row."""

    def __init__(self, window: Window, column: int = 0) -> None:
        self.window, self.column = window, column
        self.stages: list[Stage] = []

    def own(self, values: Any) -> Any:
        return np.broadcast_to(values, (1, len(self.window.columns)))[0, self.column]

    def add(self, step: str, values: Any, evidence: Evidence | None, k: tuple[int, int] | None = None) -> None:
        value = self.own(values)
        if value.dtype.kind in "iu":
            whole = int(value)
            bits = f"0x{whole % 2**32:08X}" if -(2**31) <= whole < 2**31 else f"0x{whole % 2**64:016X}"
            self.stages.append(Stage(step, whole, bits, evidence, k))
            return
        if value.itemsize == 8 and (np.isnan(value) or np.float32(value) == value):
            value = np.float32(value)
        size = value.itemsize
        bits = float(value).hex() if size == 8 else f"0x{int(value.view(f'u{size}')):0{2 * size}X}"
        self.stages.append(Stage(step, float(value), bits, evidence, k))

    def add_code(self, step: str, codes: NDArray[Any], dtype: DType, evidence: Evidence | None) -> None:
        code = np.array(self.own(codes))
        value = decode(code, dtype).item()
        whole = is_integer(dtype)
        self.stages.append(Stage(step, int(value) if whole else value, hex_code(code.item(), dtype), evidence))

    def add_stored(self, codes: NDArray[Any], dtype: DType, evidence: Evidence) -> None:
        self.add_code(f"stored as {dtype_name(dtype)}", codes, dtype, evidence)

    def apply(self, values: Floats, step: Step, *, show_operand: bool = True) -> Floats:
        """Take the window's values through a step."""
        if step.op is Op.GELU:
            return apply_steps(values, [step], self.window, self.mx_observer(Quantize(E8M0)))
        if step.factor is not None:
            self.add("x1Scale", self.window.take(step.factor), None)
            self.add("x2Scale", self.window.take(step.values), None)
            self.add(step.name, self.window.take(step.values) * self.window.take(step.factor), EVIDENCE["scale_order"])
        elif show_operand and step.role is not Role.CONSTANT:
            self.add(step.name, self.window.take(step.values, step.tile), None)
        values = apply_steps(values, [step], self.window)
        name = "that product" if step.factor is not None else step.name.removeprefix("+")
        self.add(f"{_VERBS[step.op]} {name}", values, evidence_for(step))
        return values

    def mx_observer(self, store: Quantize) -> Observer:
        """Return an observer of MX quantization, and of the GELU before it."""

        def observe(name: str, values: NDArray[Any], index: int | None) -> None:
            if name == "code":
                self.add_stored(values, store.dtype, evidence_for(store))
            elif name == "mx scale":
                self.add_code("the group's scale", values, E8M0, EVIDENCE["mx_scale"])
            elif name == "gelu v":
                self.add("rounded to bfloat16", values.astype(ml_dtypes.bfloat16), EVIDENCE["gelu"])
            else:
                label, key = _MX_LABELS[name]
                self.add(label, values, EVIDENCE[key])

        return observe

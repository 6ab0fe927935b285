"""One call of an operator, with everything that decides its outputs."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantemu import aclnn, chips
from quantemu.cases.attributes import checked_attributes, checked_options, checked_soc
from quantemu.cases.operators import Kind, Operator, find_operator
from quantemu.cases.tensors import CaseTensor
from quantemu.errors import AclnnError
from quantemu.io import StrPath as StrPath
from quantemu.io.errors import InputError, unknown
from quantemu.ops.plan import Plan
from quantemu.tensor import Tensor


def folder_name(name: str) -> str:
    """Return a case's name as one component of a path."""
    return re.sub(r"[^\w.+=@-]|^\.", "_", name) or "_"


class Tolerance(NamedTuple):
    """What a TTK case asks of an output. None stands for TTK's default."""

    rtol: float | None = None
    ptol: float | None = None
    atol: float | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """Tensors and attributes go by their C parameter names, and an absent tensor is left out.

    Copy a case with changes by `dataclasses.replace` or the `with_*` methods. Attributes that aren't given get their
    defaults, while `options` holds only those that were given.
    """

    operator: str
    soc: str
    inputs: Mapping[str, CaseTensor]
    outputs: Mapping[str, CaseTensor]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    name: str = "case"
    # The rest is what a loader knows of the case's origin.
    files: tuple[Path, ...] = ()  # the user's files, the one that describes the case first; never overwritten
    dumps: Mapping[str, Path] = field(default_factory=dict)  # outputs that came with the case
    result_names: Mapping[str, str] = field(default_factory=dict)  # file names that it gives to its outputs
    tolerances: Mapping[str, Tolerance] = field(default_factory=dict)
    unpacked: Mapping[str, CaseTensor] = field(default_factory=dict)  # float scales that were packed into words
    seeded: tuple[str, ...] = ()  # inputs that had no file, and were made up from a seed

    def __post_init__(self) -> None:
        operator = find_operator(self.operator)
        for what, given, known in (("input", self.inputs, operator.inputs), ("output", self.outputs, operator.outputs)):
            for name in given:
                if name not in known:
                    raise unknown(what, name, known)
            for name, parameter in known.items():
                if parameter.required and name not in given:
                    raise InputError(f"{operator.name} needs the {what} {name}")
        first = self.outputs[next(iter(operator.outputs))]
        checked = {
            "operator": operator.name,
            "soc": checked_soc(self.soc),
            "inputs": {name: self.inputs[name] for name in operator.inputs if name in self.inputs},
            "outputs": {name: self.outputs[name] for name in operator.outputs if name in self.outputs},
            "attributes": checked_attributes(operator, self.attributes, first.dtype),
            "options": checked_options(self.options),
        }
        vars(self).update(checked)

    @property
    def signature(self) -> Operator:
        return find_operator(self.operator)

    def with_options(self, **options: Any) -> "Case":
        return replace(self, options={**self.options, **options})

    def with_attributes(self, **attributes: Any) -> "Case":
        return replace(self, attributes={**self.attributes, **attributes})

    def with_inputs(self, **inputs: CaseTensor | None) -> "Case":
        """Return the case with some inputs replaced, added or, for None, removed."""
        merged = {**self.inputs, **inputs}
        return replace(self, inputs={name: tensor for name, tensor in merged.items() if tensor is not None})

    def on_chip(self) -> AbstractContextManager[None]:
        """Choose the case's chip and options for a block."""
        return chips.soc(self.soc, **self.options)

    def check(self) -> None:
        """Run phase 1 alone, which needs no data. Raise AclnnError if the chip would refuse the call."""
        self._phase_one()

    def plan(self, fill: int = 0) -> tuple[Plan, dict[str, Tensor]]:
        """Run phase 1. Return its plan, and the new output tensors that it will write, every byte set to `fill`."""
        plan, outputs = self._phase_one()
        for name, tensor in outputs.items():
            size = self.outputs[name].nbytes
            if size > np.iinfo(np.intp).max:
                raise MemoryError(f"{name} would take {size} bytes")
            tensor.data = np.full(size, fill, np.uint8) if fill else np.zeros(size, np.uint8)
        return plan, outputs

    def run(self, fill: int = 0) -> dict[str, CaseTensor]:
        """Compute the outputs. Bytes that the operator leaves alone, as in rows that no expert owns, are `fill`."""
        plan, outputs = self.plan(fill)
        plan.run()
        return {name: replace(self.outputs[name], data=tensor.data) for name, tensor in outputs.items()}

    def _phase_one(self) -> tuple[Plan, dict[str, Tensor]]:
        outputs = {name: Tensor(tensor.desc) for name, tensor in self.outputs.items()}
        values = {**self.attributes, **outputs, **{name: tensor.tensor() for name, tensor in self.inputs.items()}}
        arguments = [
            [values[p.name]] if p.kind is Kind.INPUT_LIST and p.name in values else values.get(p.name)
            for p in self.signature.parameters
        ]
        with self.on_chip():
            _, executor, status = getattr(aclnn, f"{self.operator}GetWorkspaceSize")(*arguments)
        if executor is None:
            message = aclnn.aclGetRecentErrMsg() or ""
            raise AclnnError(message.removesuffix(str(AclnnError("", status))), status)
        return executor.plan(), outputs

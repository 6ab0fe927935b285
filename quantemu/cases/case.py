"""One call of an operator, with everything that decides its outputs."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantemu import chips
from quantemu.cases.attributes import (
    checked_attributes,
    checked_options,
    checked_soc,
    find_operator,
    member_names,
    parameter_of,
)
from quantemu.cases.tensors import CaseTensor
from quantemu.io.errors import InputError, listing, unknown
from quantemu.ops.operator import Kind, Operator
from quantemu.ops.plan import Plan
from quantemu.tensor import Tensor


def folder_name(name: str) -> str:
    """Return a case's name as one component of a path."""
    safe = re.sub(r"[^\w.+=@-]|^\.", "_", name) or "_"
    return safe if len(safe.encode()) < 256 else f"{safe[:60]}-{hashlib.sha256(safe.encode()).hexdigest()[:12]}"


def by_parameter(operator: Operator, inputs: Mapping[str, CaseTensor]) -> dict[str, dict[str, CaseTensor]]:
    """Return the inputs of each parameter that has any, in order."""
    groups: dict[str, set[str]] = {name: set() for name in operator.inputs}
    for name in inputs:
        groups[parameter_of(operator, name).name].add(name)
    ordered = {}
    for name, members in groups.items():
        if not members and operator.inputs[name].required:
            raise InputError(f"{operator.name} needs the input {name}")
        names = member_names(name, len(members))
        if members != set(names):
            raise InputError(f"the tensors of {name} must be {listing(names)}, got {listing(sorted(members))}")
        if members:
            ordered[name] = {member: inputs[member] for member in names}
    return ordered


def input_arguments(operator: Operator, inputs: Mapping[str, CaseTensor]) -> dict[str, Any]:
    """Return the inputs as `Operator.plan` takes them."""
    groups = {name: [t.tensor() for t in members.values()] for name, members in by_parameter(operator, inputs).items()}
    return {
        name: group if operator.inputs[name].kind is Kind.INPUT_LIST else group[0] for name, group in groups.items()
    }


class Tolerance(NamedTuple):
    """What a TTK case asks of an output. None stands for TTK's default."""

    rtol: float | None = None
    ptol: float | None = None
    atol: float | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """Tensors and attributes go by their C parameter names, and an absent tensor is left out. The members of a
    list of several tensors go by names such as weight[0].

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
    declared: Operator | None = None  # for a torch function whose operator is not in the registry

    def __post_init__(self) -> None:
        operator = self.signature
        groups = by_parameter(operator, self.inputs)
        for name in self.outputs.keys() - operator.outputs:
            raise unknown("output", name, operator.outputs)
        for name, parameter in operator.outputs.items():
            if parameter.required and name not in self.outputs:
                raise InputError(f"{operator.name} needs the output {name}")
        first = self.outputs[next(iter(operator.outputs))].dtype
        defaults = {
            name: first if p.kind is Kind.DTYPE and p.default is None else p.default
            for name, p in operator.attributes.items()
        }
        checked = {
            "operator": operator.name,
            "soc": checked_soc(self.soc),
            "inputs": {name: tensor for members in groups.values() for name, tensor in members.items()},
            "outputs": {name: self.outputs[name] for name in operator.outputs if name in self.outputs},
            "attributes": defaults | checked_attributes(operator, self.attributes),
            "options": checked_options(self.options),
        }
        vars(self).update(checked)

    @property
    def signature(self) -> Operator:
        return self.declared or find_operator(self.operator)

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

    def check(self) -> Plan:
        """Return the plan of phase 1, which needs no data. Raise AclnnError if the chip would refuse the call."""
        return self._phase_one()[0]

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
        operator = self.signature
        outputs = {name: Tensor(tensor.desc) for name, tensor in self.outputs.items()}
        arguments = {name: [t] if operator.outputs[name].kind is Kind.OUTPUT_LIST else t for name, t in outputs.items()}
        with self.on_chip():
            return operator.plan({**self.attributes, **input_arguments(operator, self.inputs), **arguments}), outputs

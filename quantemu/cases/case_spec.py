"""A case as its file describes it, before any tensor is read."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from quantemu import chips
from quantemu.cases.arguments import InputSlot, describe_outputs, left_dtype
from quantemu.cases.attributes import checked_options, chosen_soc, parameter_of
from quantemu.cases.case import Case
from quantemu.cases.specs import InputSpec, OutputSpec
from quantemu.cases.tensors import CaseTensor
from quantemu.errors import QuantemuWarning
from quantemu.io.errors import InputError, about, unknown
from quantemu.ops.operator import Operator

MSPROBE_DATA = "dump_tensor_data"
_LARGE = 1 << 22  # elements or bytes


@dataclass(frozen=True)
class Overrides:
    """What the caller gives in place of what a file says."""

    soc: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, InputSpec] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    data: Path | None = None  # a TTK data folder
    encoding: str | None = None

    def target(
        self, soc: str | None, options: Mapping[str, Any], only: chips.Chip | None
    ) -> tuple[str, dict[str, Any]]:
        """Return the SoC and the options. A file that names no chip follows the process's choice."""
        if not (self.soc or soc):
            chosen = chips.get_options()._asdict().items()
            options = {**{name: value for name, value in chosen if value != chips.OPTIONS[name][0]}, **options}
        soc = chosen_soc(self.soc or soc) or (only and only.value)
        if soc is None:
            raise InputError(
                "no chip is named, and the chips give different bits: pass --soc Ascend910B or --soc Ascend950"
            )
        return soc, checked_options({**options, **self.options})


class LazyCase(NamedTuple):
    """A case whose tensors have not been read."""

    name: str
    load: Callable[[], Case]
    skipped: str | None = None  # why it is not to be run


def selected(names: Sequence[str], select: str | None, what: str) -> list[str]:
    """Return the names that a name or a pattern picks. None picks them all."""
    if select is None:
        return list(names)
    picked = [select] if select in names else [name for name in names if fnmatchcase(name, select)]
    if not picked:
        raise unknown(what, select, names)
    return picked


def check_before_filling(case: Case) -> None:
    """Refuse a call that the chip would, or that can never fit in this machine's memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantemuWarning)  # running the case gives them
        case.check()
    tensors = {**case.inputs, **case.outputs}
    needed, memory = sum(t.nbytes for t in tensors.values()), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        name = max(tensors, key=lambda name: tensors[name].nbytes)
        raise MemoryError(f"The tensors take {needed:,} bytes of this machine's {memory:,}; {name} is {tensors[name]}")


@dataclass(frozen=True)
class CaseSpec:
    path: Path
    name: str
    operator: Operator
    inputs: Mapping[str, InputSpec]
    outputs: Mapping[str, OutputSpec]
    attributes: Mapping[str, Any]
    soc: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def load(self, overrides: Overrides, ready: Mapping[str, CaseTensor] | None = None) -> Case:
        """Read the tensors. `ready` are inputs that need no reading, unless the caller replaces them."""
        operator, attributes = self.operator, {**self.attributes, **overrides.attributes}
        soc, options = overrides.target(self.soc, self.options, operator.only_chip)
        specs = {name: self.inputs.get(name, InputSpec()).updated(spec) for name, spec in overrides.tensors.items()}
        inputs = {name: tensor for name, tensor in (ready or {}).items() if name not in specs}
        specs = {name: spec for name, spec in {**self.inputs, **specs}.items() if name not in inputs}
        fills = {}
        for name in sorted(specs, key=lambda name: operator.parameters.index(parameter_of(operator, name))):
            slot = InputSlot.of(operator, name, left_dtype(operator, inputs), attributes)
            is_own = name in self.inputs and self.inputs[name].file == specs[name].file
            with about(name):
                inputs[name], fills[name] = slot.open(specs[name], None if is_own else overrides.tensors.get(name))
        dumps = {name: spec.dump for name, spec in self.outputs.items() if spec.dump}
        named = [spec.file for spec in (*self.inputs.values(), *overrides.tensors.values()) if spec.file]
        case = Case(
            operator.name,
            soc,
            inputs,
            describe_outputs(operator, soc, inputs, attributes, self.outputs),
            attributes,
            options,
            self.name,
            files=(self.path, *named, *dumps.values()),
            dumps=dumps,
            result_names={name: str(spec.file) for name, spec in self.outputs.items() if spec.file},
        )
        # A small call loads even if the chip refuses it, so that it can be looked at and mended.
        if any(max(inputs[name].desc.size, inputs[name].nbytes) > _LARGE for name in fills):
            check_before_filling(case)
        for name, fill in fills.items():
            with about(name):
                inputs[name] = fill()
        return replace(case, inputs=inputs)

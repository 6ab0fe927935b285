"""A case as its file describes it, before any tensor is read."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from quantemu import chips
from quantemu.cases import shapes
from quantemu.cases.arguments import describe_argument
from quantemu.cases.attributes import checked_attributes, chosen_soc
from quantemu.cases.case import Case
from quantemu.cases.entries import Entry
from quantemu.cases.inputs import open_input
from quantemu.cases.operators import Operator
from quantemu.cases.tensors import CaseTensor
from quantemu.errors import QuantemuWarning
from quantemu.formats import DType
from quantemu.io.errors import InputError, about, unknown

_LARGE = 1 << 22


@dataclass(frozen=True)
class Changes:
    """What the caller puts in place of a file's own words."""

    soc: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Entry] = field(default_factory=dict)
    data: Path | None = None  # a TTK data folder
    encoding: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)

    def target(self, operator: Operator, soc: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return a Case's `soc` and `options`. A file that names no chip follows the process's choice."""
        if soc := self.soc or soc:
            return {"soc": soc, "options": {**options, **self.options}}
        soc = chosen_soc() or operator.only_chip
        if soc is None:
            raise InputError(
                "no chip is named, and the chips give different bits: pass --soc Ascend910B or --soc Ascend950"
            )
        chosen = chips.get_options()._asdict().items()
        ambient = {name: value for name, value in chosen if value != chips.OPTIONS[name][0]}
        return {"soc": soc, "options": {**ambient, **options, **self.options}}


class Found(NamedTuple):
    """A case whose tensors have not been read."""

    name: str
    load: Callable[[], Case]
    skipped: str | None = None  # why its file says not to run it


def check_if_large(case: Case) -> None:
    """Raise if the chip refuses a call whose inputs would take long to fill. A small one loads, and can be mended."""
    if any(max(tensor.desc.size, tensor.nbytes) > _LARGE for tensor in case.inputs.values()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QuantemuWarning)  # running the case gives them
            case.check()


def selected(names: Sequence[str], select: str | None, what: str) -> list[str]:
    """Return the names that a name or a pattern picks. None picks them all."""
    if select is None:
        return list(names)
    picked = [select] if select in names else [name for name in names if fnmatchcase(name, select)]
    if not picked:
        raise unknown(what, select, names)
    return picked


@dataclass(frozen=True)
class Draft:
    path: Path
    name: str
    operator: Operator
    inputs: Mapping[str, Entry]
    outputs: Mapping[str, Entry]
    attributes: Mapping[str, Any]
    soc: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def load(self, changes: Changes, ready: Mapping[str, CaseTensor] | None = None) -> Case:
        """Read the tensors. `ready` are inputs that need no reading."""
        if changes.attributes:
            changed = replace(self, attributes={**self.attributes, **changes.attributes})
            return changed.load(replace(changes, attributes={}), ready)
        operator = self.operator
        target = changes.target(operator, self.soc, self.options)
        entries = dict(self.inputs)
        for name, entry in changes.tensors.items():
            if name not in operator.inputs:
                raise unknown("input", name, operator.inputs)
            entries[name] = entries.get(name, Entry()).updated(entry)
        inputs, fills = self._open_inputs(entries, changes, ready or {})
        outputs = self._describe_outputs(inputs)
        dumps = {name: entry.dump for name, entry in self.outputs.items() if entry.dump}
        named = [entry.file for entry in (*self.inputs.values(), *changes.tensors.values()) if entry.file]
        case = Case(
            operator.name,
            inputs=inputs,
            outputs=outputs,
            attributes=self.attributes,
            name=self.name,
            files=(self.path, *named, *dumps.values()),
            dumps=dumps,
            result_names={name: str(entry.file) for name, entry in self.outputs.items() if entry.file},
            **target,
        )
        check_if_large(case)
        for name, fill in fills.items():
            with about(name):
                inputs[name] = fill()
        return replace(case, inputs=inputs)

    def _open_inputs(
        self, entries: Mapping[str, Entry], changes: Changes, ready: Mapping[str, CaseTensor]
    ) -> tuple[dict[str, CaseTensor], dict[str, Callable[[], CaseTensor]]]:
        inputs: dict[str, CaseTensor] = {}
        fills = {}
        for name, parameter in self.operator.inputs.items():
            if name in ready:
                inputs[name] = ready[name]
            elif name in entries:
                left: DType | None = inputs["x1"].dtype if "x1" in inputs else None
                with about(name):
                    inputs[name], fills[name] = open_input(
                        self.operator,
                        name,
                        entries[name],
                        left,
                        supplied=changes.tensors.get(name),
                        n_first=bool(self.attributes.get("transposeX2")),
                    )
            elif parameter.required:
                raise InputError(f"{self.operator.name} needs the input {name}")
        return inputs, fills

    def _describe_outputs(self, inputs: Mapping[str, CaseTensor]) -> dict[str, CaseTensor]:
        outputs: dict[str, CaseTensor] = {}
        attributes: Mapping[str, Any] | None = None
        for name, parameter in self.operator.outputs.items():
            if name not in self.outputs and not parameter.required:
                continue
            entry = self.outputs.get(name, Entry())
            with about(name):
                dtype = entry.dtype
                if dtype is None:
                    dtype = shapes.output_dtype(self.operator, name, inputs, self.attributes)
            attributes = attributes or checked_attributes(self.operator, self.attributes, dtype)
            with about(name):
                shape = entry.shape
                if shape is None:
                    shape = shapes.output_shape(self.operator, name, dtype, inputs, attributes)
                outputs[name] = describe_argument(self.operator, name, replace(entry, dtype=dtype, shape=shape))
        return outputs

"""A row of a TTK csv as a case."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from quantemu import chips
from quantemu.cases.arguments import InputSlot, left_dtype
from quantemu.cases.attributes import find_operator
from quantemu.cases.case import Case
from quantemu.cases.case_spec import CaseSpec, Overrides, check_quietly
from quantemu.cases.generate import seeded_tensor
from quantemu.cases.specs import STORAGE, InputSpec, OutputSpec
from quantemu.cases.ttk import columns, data
from quantemu.cases.ttk.columns import Members
from quantemu.cases.ttk.table import Row
from quantemu.io.errors import InputError, about
from quantemu.ops.operator import Kind, Operator
from quantemu.ops.plan import warn


class RowCall(NamedTuple):
    """The aclnn call that a row describes. `inputs` and `outputs` are in the row's own order."""

    operator: Operator
    inputs: Members
    outputs: Members
    specs: Mapping[str, InputSpec]
    attributes: dict[str, Any]  # and the values of small tensors


def known_attributes(row: Row, known: Iterable[str], owner: str) -> dict[str, Any]:
    """Return the attributes that are parameters. TTK ignores the others, so only a slip is an error."""
    attributes, names = row.attributes(), {name.lower().replace("_", ""): name for name in known}
    for key in attributes.keys() - names.values():
        for near in get_close_matches(str(key).lower().replace("_", ""), names, n=1, cutoff=0.7):
            raise InputError(f"unknown attribute {key!r}; did you mean {names[near]!r}?")
        warn(f"{row.name}: the attribute {key!r} is ignored, since {owner} has no such parameter")
        del attributes[key]
    return attributes


def _aclnn_call(row: Row) -> RowCall:
    operator = find_operator(row.cells.get("api_name", ""))
    members, specs = columns.tensor_specs(row, [*operator.inputs.values(), *operator.outputs.values()])
    inputs, outputs = ({name: members[name] for name in side} for side in (operator.inputs, operator.outputs))
    attributes = known_attributes(row, [*operator.attributes, *operator.inputs], operator.name)
    return RowCall(operator, inputs, outputs, specs, attributes)


def only_soc(row: Row) -> str | None:
    return row.socs()[0] if len({chips.SOCS[soc][0] for soc in row.socs()}) == 1 else None


def load_row(path: Path, row: Row, overrides: Overrides, alone: bool) -> Case:
    if row.overflow:
        raise InputError("the row has more cells than the header; put a cell that has commas in double quotes")
    if (name := row.cells.get("api_name", "")).startswith("torch"):
        raise InputError(f"{name} makes this an end-to-end case; only aclnn cases can be run from a csv")
    operator, inputs, outputs, specs, attributes = _aclnn_call(row)
    tensors = {**inputs, **outputs}
    files = columns.paths(row, "manual_tensor_binaries", tensors, path.parent)
    files |= columns.paths(row, "manual_input_binaries", inputs, path.parent)
    dumps = columns.paths(row, "manual_golden_binaries", outputs, path.parent)
    if folder := data.row_folder(path, row.name, overrides.data, alone):
        lists = [name for name, parameter in operator.inputs.items() if parameter.kind is Kind.INPUT_LIST]
        files |= data.input_files(folder, tensors, lists)
        dumps |= data.golden_files(folder, list(outputs), len(inputs))
    given, lacking = {name: spec for name, spec in specs.items() if name not in outputs}, {}
    for name, spec in given.items():
        with about(name):
            tensor = InputSlot.of(operator, name, left_dtype(operator, given), {}).describe(spec)
            values = attributes.pop(name, None)
            if name in overrides.tensors or not tensor.desc.size:
                continue
            if name in files:
                given[name] = data.informed(spec.but(file=files[name], layout=STORAGE), tensor)
            elif values is not None:
                given[name] = spec.but(values=values)
            else:
                lacking[name] = tensor
    if lacking and (files or dumps or folder):
        first = next(iter(lacking))
        raise InputError(f"the case has data, but none for {', '.join(lacking)}; supply it with --tensor {first}=FILE")
    results = {name: OutputSpec(**specs[name].given(), dump=dumps.get(name)) for name in outputs if name in specs}
    case = CaseSpec(path, row.name, operator, given, results, attributes, only_soc(row)).load(overrides, lacking)
    if lacking:
        check_quietly(case)  # a row that the chip refuses may have huge shapes
        limits = columns.ranges(row, tensors)
        case = case.with_inputs(**{name: seeded_tensor(case, name, limits[name]) for name in lacking})
    own = [file for file in folder.iterdir() if file.name.startswith(("input_", "golden_"))] if folder else []
    return replace(case, tolerances=columns.tolerances(row, outputs), files=(*case.files, *own), seeded=tuple(lacking))

"""A row of a TTK csv as a case: an aclnn row, a kernel row, or an end-to-end row that calls torch_npu."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from quantemu import chips
from quantemu.cases.arguments import InputSlot, describe, left_dtype
from quantemu.cases.attributes import find_operator
from quantemu.cases.case import Case
from quantemu.cases.case_spec import CaseSpec, Overrides, check_before_filling
from quantemu.cases.generate import seeded_tensor
from quantemu.cases.labels import informed
from quantemu.cases.specs import STORAGE, InputSpec, OutputSpec
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.ttk import columns, data
from quantemu.cases.ttk.columns import Members
from quantemu.cases.ttk.kernels import RowCall, kernel_call
from quantemu.cases.ttk.table import CsvRow
from quantemu.io.arrays import import_torch
from quantemu.io.errors import InputError, about, unknown
from quantemu.layouts import NZ_BLOCK_BYTES, NZ_FORMATS
from quantemu.ops.operator import Kind, Parameter


class _RowData(NamedTuple):
    """The files of a row."""

    inputs: dict[str, Path]
    dumps: dict[str, Path]
    folder: Path | None

    @classmethod
    def find(
        cls,
        path: Path,
        row: CsvRow,
        folder: Path | None,
        inputs: Members,
        outputs: Members,
        parameters: Iterable[Parameter],
    ) -> "_RowData":
        files = columns.paths(row, "manual_tensor_binaries", {**inputs, **outputs}, path.parent)
        files |= columns.paths(row, "manual_input_binaries", inputs, path.parent)
        goldens = columns.goldens(row, inputs, outputs)
        dumps = columns.paths(row, "manual_golden_binaries", goldens, path.parent)
        if folder:
            names = [parameter.name for parameter in parameters if parameter.kind is Kind.INPUT_LIST]
            files |= data.input_files(folder, {**inputs, **outputs}, names)
            dumps |= data.golden_files(folder, list(goldens), len(inputs))
        return cls(files, dumps, folder)

    def source(self, name: str, spec: InputSpec, tensor: CaseTensor, values: Any) -> InputSpec | None:
        """Return a spec with its file or values, or None if its data is to be made up."""
        if not tensor.desc.size:
            return spec
        if name in self.inputs:
            return informed(spec.but(file=self.inputs[name], layout=STORAGE), tensor)
        if values is not None:
            return spec.but(values=values)
        if self.inputs or self.dumps or self.folder:
            raise InputError(f"the case has data, but none for {name}; supply it with --tensor {name}=FILE")
        return None

    def files(self) -> list[Path]:
        near = [f for f in self.folder.iterdir() if f.name.startswith(("input_", "golden_"))] if self.folder else []
        return [*self.inputs.values(), *self.dumps.values(), *near]


def _only_soc(row: CsvRow) -> str | None:
    return row.socs()[0] if len({chips.SOCS[soc][0] for soc in row.socs()}) == 1 else None


def _aclnn_call(row: CsvRow) -> RowCall:
    operator = find_operator(row.cells.get("api_name", ""))
    members, specs = columns.tensor_specs(row, [*operator.inputs.values(), *operator.outputs.values()])
    inputs, outputs = ({name: members[name] for name in side} for side in (operator.inputs, operator.outputs))
    attributes = row.known_attributes([*operator.attributes, *operator.inputs], operator.name)
    return RowCall(operator, inputs, outputs, specs, attributes)


def _without_absent(attributes: Mapping[str, Any], members: Members) -> dict[str, Any]:
    absent = {name for name, names in members.items() if not names}
    for name in (name for name in absent if attributes.get(name) is not None):
        raise InputError(f"the attributes give values for {name}, but the row gives it no shape")
    return {name: value for name, value in attributes.items() if name not in absent}


def _load_call(path: Path, row: CsvRow, folder: Path | None, overrides: Overrides) -> Case:
    is_kernel = "op_name" in row.cells and "api_name" not in row.cells
    operator, inputs, outputs, specs, attributes, finish = kernel_call(row) if is_kernel else _aclnn_call(row)
    attributes = _without_absent(attributes, inputs)
    found = _RowData.find(path, row, folder, inputs, outputs, operator.parameters)
    given, lacking = {name: spec for name, spec in specs.items() if name not in outputs}, {}
    for name, spec in given.items():
        with about(name):
            tensor = InputSlot.of(operator, name, left_dtype(operator, given), {}).describe(spec)
            values = attributes.pop(name, None)
            source = spec if name in overrides.tensors else found.source(name, spec, tensor, values)
        if source is None:
            lacking[name] = tensor
        given[name] = source or spec
    results = {name: OutputSpec(**specs[name].given(), dump=found.dumps.get(name)) for name in outputs if name in specs}
    case = CaseSpec(path, row.name, operator, given, results, attributes, _only_soc(row)).load(overrides, lacking)
    if lacking:
        check_before_filling(case)
        limits = columns.ranges(row, {**inputs, **outputs})
        case = case.with_inputs(**{name: seeded_tensor(case, name, limits[name]) for name in lacking})
    files, tolerances = (*case.files, *found.files()), columns.tolerances(row, columns.goldens(row, inputs, outputs))
    case = replace(case, tolerances=tolerances, files=files, seeded=tuple(lacking))
    return finish(case) if finish else case


def _load_torch_call(path: Path, row: CsvRow, folder: Path | None, overrides: Overrides) -> Case:
    import_torch()
    from quantemu.cases import torch_calls

    function = torch_calls.find_function(row.cells["api_name"])
    parameters = torch_calls.parameters_of(function)
    tensors: list[Parameter] = [p for p in parameters.values() if p.kind in (Kind.INPUT, Kind.INPUT_LIST)]
    members, specs = columns.tensor_specs(row, tensors)
    attributes = _without_absent({**row.known_attributes(parameters, function), **overrides.attributes}, members)
    arguments = torch_calls.keyword_values(function, {k: v for k, v in attributes.items() if k not in members})
    # The kit casts to NZ on the device, so its files hold ND.
    views = {name: describe(spec.but(format=None)) for name, spec in specs.items()}
    for parameter in tensors:
        held = [
            torch_calls.zeros(views[name], NZ_BLOCK_BYTES if specs[name].format in NZ_FORMATS else 0)
            for name in members[parameter.name]
        ]
        arguments[parameter.name] = None if not held else held if parameter.kind is Kind.INPUT_LIST else held[0]
        if held and (label := torch_calls.label_of(views[members[parameter.name][0]].dtype)):
            arguments.setdefault(f"{parameter.name}_dtype", label)
    for name in arguments.keys() ^ parameters:
        if name in arguments or parameters[name].required:
            raise InputError(f"{function} {'has no' if name in arguments else 'needs the attribute'} {name}")
    soc, options = overrides.target(_only_soc(row), {}, None)
    with chips.soc(soc, **options):
        call = torch_calls.TorchCall(function, arguments)
        blank = call.case(soc, options, filled=False, name=row.name)
        check_before_filling(blank)
        outputs = {name or f"output {number}": [name] if name else [] for number, (name, _) in enumerate(call.returned)}
        found = _RowData.find(path, row, folder, members, outputs, tensors)
        supplied = {call.torch_name(name): spec for name, spec in overrides.tensors.items()}
        for name in supplied.keys() - specs:
            raise unknown("input", name, specs)
        limits, seeded = columns.ranges(row, members), []
        for name, spec in specs.items():
            with about(name):
                if name in supplied:
                    call.read(name, supplied[name])
                elif source := found.source(name, spec.but(format=None), views[name], attributes.get(name)):
                    torch_calls.copy_bytes(InputSlot(name).open(source)[1](), call.tensors[name])
                else:
                    key = call.input_of(name)
                    call.fill(name, seeded_tensor(blank, key or name, limits[name], None if key else views[name]))
                    seeded.append(name)
        files = (path, *found.files(), *(spec.file for spec in supplied.values() if spec.file))
        case = call.case(soc, options, name=row.name, files=files, dumps=found.dumps, seeded=tuple(seeded))
    return replace(case, tolerances=columns.tolerances(row, outputs))


def load_row(path: Path, row: CsvRow, overrides: Overrides, alone: bool) -> Case:
    """`alone` says that no other row is wanted."""
    if row.overflow:
        raise InputError("the row has more cells than the header; put a cell that has commas in double quotes")
    if not row.cells.keys() & {"api_name", "op_name"}:
        raise InputError("it names no operator; begin a note with #")
    load = _load_torch_call if "." in row.cells.get("api_name", "") else _load_call
    return load(path, row, data.row_folder(path, row.name, overrides.data, alone), overrides)

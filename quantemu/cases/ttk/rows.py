"""A row of a TTK csv as a case."""

import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from quantemu import _kernels, chips
from quantemu.cases import random_data
from quantemu.cases.arguments import carried_dtype, describe_argument
from quantemu.cases.case import Case
from quantemu.cases.drafts import Changes, Draft
from quantemu.cases.entries import Entry
from quantemu.cases.operators import Kind, Operator, Parameter, find_operator
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.ttk import columns, data
from quantemu.cases.ttk.table import ATTRIBUTE_COLUMNS, Row
from quantemu.io.errors import InputError, about
from quantemu.ops.plan import warn

_GROUP_LISTS = ("groupList", "groupIndexOptional")


def _data_folder(path: Path, row: Row, changes: Changes, alone: bool) -> Path | None:
    """`alone` says that no other row is wanted, so that a folder of any name can be this row's."""
    names = data.folder_names(row.name)
    roots = [path.parent, path.parent / "manual_data"] if changes.data is None else [changes.data]
    for folder in (root / name for root in roots for name in names):
        if data.is_data_folder(folder):
            return folder
    if changes.data is None or (data.is_data_folder(changes.data) and (alone or changes.data.resolve().name in names)):
        return changes.data
    raise InputError(f"{changes.data / names[0]} is not a folder of input_<i>_<dtype> files")


def _input_files(
    folder: Path, parameters: Sequence[Parameter], present: Mapping[str, Entry], outputs: int
) -> dict[str, Path]:
    files = data.files_of(folder, "input")
    found, position = {}, 0
    for parameter in parameters:
        file = files.get(position)
        if parameter.name not in present and parameter.kind is Kind.INPUT_LIST and file and position + 1 not in files:
            continue  # an empty list may take no position
        if file and parameter.name not in present:
            raise InputError(f"the csv has no {parameter.name}, but {file} is in its position")
        if file:
            found[parameter.name] = file
        position += 1
    for file in (file for index, file in files.items() if file and index >= position + outputs):
        raise InputError(f"the csv has only {position + outputs} tensors, but there is {file}")
    return found


def _golden_files(folder: Path, outputs: Sequence[Parameter], inputs: int) -> dict[str, Path]:
    files = data.files_of(folder, "golden")
    first = inputs if 0 not in files and max(files, default=0) >= len(outputs) else 0
    return {p.name: file for position, p in enumerate(outputs, first) if (file := files.get(position))}


def _seed(case: Case, names: Sequence[str], limits: Mapping[str, list[float]]) -> Case:
    """Make up the data of some inputs, the same on every run."""
    case.check()  # a row that the chip refuses may have huge shapes
    made = {}
    for name in names:
        tensor = case.inputs[name]
        random = np.random.default_rng(zlib.crc32(unicodedata.normalize("NFC", f"{case.name} {name}").encode()))
        with about(name), _kernels.ieee_mode(), np.errstate(over="ignore"):
            if name in _GROUP_LISTS:
                counts = random_data.row_counts(random, prod(case.inputs["x"].shape[:-1]), prod(tensor.shape))
                counts = counts if case.attributes.get("groupListType") else counts.cumsum()
                made[name] = tensor.with_array(random_data.nearest(counts, tensor.dtype).reshape(tensor.shape))
            else:
                carried = carried_dtype(case.signature, name, tensor.dtype)
                made[name] = replace(tensor, data=random_data.uniform_bytes(random, tensor, limits[name], carried))
    return replace(case.with_inputs(**made), seeded=tuple(names))


def _attributes(row: Row, operator: Operator) -> dict[str, Any]:
    """Merge the columns of attributes, of which the later win. TTK ignores a key that is no parameter."""
    attributes = {}
    for column in ATTRIBUTE_COLUMNS:
        table = row.literal(column) or {}
        if not isinstance(table, dict):
            raise InputError(f"{column} must be a dict, got {table!r:.60}")
        attributes |= table
    known = {name.lower(): name for name in (*operator.attributes, *operator.inputs)}
    for key in [key for key in attributes if key not in known.values()]:
        for near in get_close_matches(str(key).lower().replace("_", ""), known, n=1, cutoff=0.7):
            raise InputError(f"unknown attribute {key!r}; did you mean {known[near]!r}?")
        warn(f"{row.name}: the attribute {key!r} is ignored, since {operator.name} has no such parameter")
        del attributes[key]
    return attributes


def _operator(row: Row) -> Operator:
    if row.overflow:
        raise InputError("the row has more cells than the header; put a cell that has commas in double quotes")
    name = row.cells.get("api_name", "")
    if name.startswith("torch"):
        raise InputError(f"{name} makes this an end-to-end case; only aclnn cases can be run from a csv")
    return find_operator(name)


def _only_soc(row: Row) -> str | None:
    allowed = columns.allowed_socs(row)
    return allowed[0] if len({chips.SOCS[soc][0] for soc in allowed}) == 1 else None


def load_row(path: Path, row: Row, changes: Changes, alone: bool) -> Case:
    operator = _operator(row)
    inputs, outputs = list(operator.inputs.values()), list(operator.outputs.values())
    entries = columns.entries(row, inputs + outputs)
    attributes = _attributes(row, operator)
    files = {n: path.parent / f for n, f in columns.paths(row, "manual_tensor_binaries", inputs + outputs).items()}
    files |= {n: path.parent / f for n, f in columns.paths(row, "manual_input_binaries", inputs).items()}
    dumps = {n: path.parent / f for n, f in columns.paths(row, "manual_golden_binaries", outputs).items()}
    others: list[Path] = []
    if folder := _data_folder(path, row, changes, alone):
        files |= _input_files(folder, inputs, entries, len(outputs))
        dumps |= _golden_files(folder, outputs, len(inputs))
        others = list(folder.iterdir())
    lacking: dict[str, CaseTensor] = {}
    left = entries["x1"].dtype if "x1" in entries else None
    for name in [name for name in operator.inputs if name in entries]:
        with about(name):
            tensor, values = describe_argument(operator, name, entries[name], left), attributes.pop(name, None)
            if name in changes.tensors:
                continue
            if name in files and tensor.desc.size:
                entries[name] = data.informed(replace(entries[name], file=files[name], layout="storage"), tensor)
            elif values is not None:
                entries[name] = replace(entries[name], values=values)
            elif tensor.desc.size:
                lacking[name] = tensor
    if lacking and (files or dumps or folder):
        first = next(iter(lacking))
        raise InputError(f"the case has data, but none for {', '.join(lacking)}; supply it with --tensor {first}=FILE")
    draft = Draft(
        path,
        row.name,
        operator,
        {name: entry for name, entry in entries.items() if name in operator.inputs},
        {name: replace(entry, dump=dumps.get(name)) for name, entry in entries.items() if name in operator.outputs},
        attributes,
        _only_soc(row),
    )
    case = draft.load(changes, lacking)
    ours = [file for file in others if file.name.startswith(("input_", "golden_"))]
    case = replace(case, tolerances=columns.tolerances(row, list(case.outputs)), files=(*case.files, *ours))
    return _seed(case, list(lacking), columns.ranges(row, inputs + outputs)) if lacking else case

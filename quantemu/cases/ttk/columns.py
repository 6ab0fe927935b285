"""The columns that have one item for each tensor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantemu.cases.attributes import member_names
from quantemu.cases.case import Tolerance
from quantemu.cases.specs import InputSpec
from quantemu.cases.ttk.table import VIEW_COLUMNS, CsvRow
from quantemu.io.errors import InputError, about
from quantemu.io.schema import validate
from quantemu.ops.operator import Kind, Parameter

Members = Mapping[str, Sequence[str]]  # the names of each parameter's tensors, in the row's order
_SHAPES = ("shape", "storage_shape", "strides")
_DEFAULT_LIMIT = 2.0


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_nested(value: Any) -> bool:
    return _is_sequence(value) and any(map(_is_sequence, value))


def _spread(value: Any, count: int, column: str) -> list[Any]:
    """Return one item for each of `count` tensors. A single item serves them all, and those left off are None."""
    if not _is_sequence(value) or len(value) == 1:
        return [value[0] if _is_sequence(value) else value] * count
    if len(value) > count:
        raise InputError(f"{column} has {len(value)} items for {count} tensors")
    return [*value, *[None] * (count - len(value))]


def _by_tensor(value: Any, members: Members, column: str, tuples: bool = False) -> dict[str, Any]:
    """Return each tensor's item. A list has one more level of brackets. With `tuples`, an item is a tuple itself."""
    found: dict[str, Any] = {}
    for names, item in zip(members.values(), _spread(value, len(members), column), strict=True):
        is_list = (_is_nested(item) or item in ((None,), [None])) if tuples else _is_sequence(item)
        found |= dict(
            zip(names, _spread(item if is_list else [item], len(names), column) if names else (), strict=True)
        )
    return found


def tensor_specs(
    row: CsvRow, parameters: Sequence[Parameter], columns: Mapping[str, str] = VIEW_COLUMNS
) -> tuple[dict[str, list[str]], dict[str, InputSpec]]:
    """Return the names of each parameter's tensors, and their specs. `columns` gives the column of each key."""
    shapes = row.literal(columns["shape"])
    if not _is_sequence(shapes) or len(shapes) > len(parameters) or any(p.required for p in parameters[len(shapes) :]):
        raise InputError(
            f"{columns['shape']} must have a shape or None for each of {', '.join(p.name for p in parameters)}; "
            f"got {len(shapes) if _is_sequence(shapes) else repr(shapes)}"
        )
    shapes, members = [*shapes, *[None] * (len(parameters) - len(shapes))], {}
    for parameter, shape in zip(parameters, shapes, strict=True):
        is_list = parameter.kind in (Kind.INPUT_LIST, Kind.OUTPUT_LIST)
        absent = shape is None or shape in ((None,), [None]) or (is_list and shape in ((), []))
        count = 0 if absent else len(shape) if _is_nested(shape) else 1
        if count > 1 and parameter.kind is not Kind.INPUT_LIST:
            raise InputError(f"{parameter.name} is one tensor, but {columns['shape']} has a list of {count}")
        members[parameter.name] = member_names(parameter.name, count)
    items = {key: _by_tensor(row.literal(column), members, column, key in _SHAPES) for key, column in columns.items()}
    specs = {}
    for name in items["shape"]:
        table = {key: items[key][name] for key in columns}
        for key in table.keys() & _SHAPES:
            table[key] = (table[key],) if isinstance(table[key], int) else table[key]  # (64) for (64,)
            table[key] = None if key != "shape" and table[key] in ((), []) else table[key]
        with about(name):
            if table["dtype"] is None or table["shape"] is None:
                raise InputError(f"it has a shape, but no dtype in {columns['dtype']}")
            specs[name] = validate(InputSpec, table)
    return members, specs


def goldens(row: CsvRow, inputs: Members, outputs: Members) -> Members:
    """Return the outputs that the kit compares, in the order of their golden files and tolerances."""
    names, indexes = [*inputs, *outputs], row.literal("output_tensor_indexes")
    positions = {index: name for at, name in enumerate(names) if name in outputs for index in (at, at - len(names))}
    indexes = indexes if _is_sequence(indexes) else [indexes]
    if not indexes or not all(type(index) is int and index in positions for index in indexes):
        return outputs
    return {positions[index]: outputs[positions[index]] for index in indexes}


def paths(row: CsvRow, column: str, members: Members, folder: Path) -> dict[str, Path]:
    """Return the files that a manual_*_binaries column gives, by tensor."""
    value = row.literal(column)
    items = list(value) if _is_sequence(value) else [value]
    with about(column):  # one file serves only the first tensor
        files = _by_tensor(items + [None] * (len(members) - len(items)), members, column)
        specs = {name: validate(InputSpec, {"file": file}) for name, file in files.items() if file}
    return {name: folder / spec.file for name, spec in specs.items() if spec.file}


def _numbers(value: Any, column: str) -> list[float | None]:
    try:
        return [None if item is None else float(item) for item in (value if _is_sequence(value) else [value])]
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{column} must hold numbers, got {value!r:.60}") from None


def _tuples(row: CsvRow, column: str, members: Members) -> dict[str, Any]:
    """As `_by_tensor`, for a column whose items are tuples of numbers and may be a single one without brackets."""
    value = row.literal(column)
    return _by_tensor(value if _is_nested(value) else [value], members, column, tuples=True)


def ranges(row: CsvRow, members: Members) -> dict[str, list[float]]:
    found = {}
    for name, item in _tuples(row, "input_data_ranges", members).items():
        numbers = _numbers(item, "input_data_ranges")
        low, high = [*numbers, None, None][:2]
        limits = [-_DEFAULT_LIMIT if low is None else low, _DEFAULT_LIMIT if high is None else high]
        found[name] = limits + [number for number in numbers[2:] if number is not None]
    return found


def tolerances(row: CsvRow, outputs: Members) -> dict[str, Tolerance]:
    def limits(value: Any, column: str) -> list[float | None]:
        numbers = _numbers(value, column)
        if not all(number is None or 0 <= number < float("inf") for number in numbers):
            raise InputError(f"{column} must be finite and not negative, got {value!r:.60}")
        return [*numbers, None, None]

    absolutes = _by_tensor(row.literal("absolute_precision"), outputs, "absolute_precision")
    found = {}
    for name, pair in _tuples(row, "precision_tolerances", outputs).items():
        rtol, ptol, *_ = limits(pair, "precision_tolerances")
        found[name] = Tolerance(rtol, ptol, limits(absolutes[name], "absolute_precision")[0])
    return {name: tolerance for name, tolerance in found.items() if tolerance != Tolerance()}

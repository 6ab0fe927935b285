"""The columns that have one item for each tensor, output or chip."""

import re
from collections.abc import Sequence
from typing import Any

from quantemu import chips
from quantemu.cases.case import Tolerance
from quantemu.cases.entries import Entry, make_entry
from quantemu.cases.operators import Kind, Parameter
from quantemu.cases.ttk.table import Row
from quantemu.io.errors import InputError, about

_DESCRIPTOR = {
    "tensor_view_shapes": "shape",
    "tensor_dtypes": "dtype",
    "tensor_formats": "format",
    "tensor_storage_shapes": "storage_shape",
    "tensor_view_strides": "strides",
    "tensor_view_offsets": "offset",
}
_SHAPES = ("shape", "storage_shape", "strides")
_DEFAULT_LIMIT = 2.0


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _spread(value: Any, count: int, column: str) -> list[Any]:
    """Return one item for each of `count` tensors. A single item serves them all, and those left off are None."""
    if not is_sequence(value) or len(value) == 1:
        return [value[0] if is_sequence(value) else value] * count
    if len(value) > count:
        raise InputError(f"{column} has {len(value)} items for {count} tensors")
    return [*value, *[None] * (count - len(value))]


def _only_member(value: Any, nested: bool) -> Any:
    """Return what a column says of the one tensor of a list. `nested` columns give each tensor a tuple."""
    if not is_sequence(value) or (nested and value and not (is_sequence(value[0]) or value[0] is None)):
        return value
    if len(value) > 1:
        raise InputError(f"the operator takes a list of one tensor, got {len(value)}")
    return value[0] if value else None


def entries(row: Row, parameters: Sequence[Parameter]) -> dict[str, Entry]:
    """Describe the tensors that are present."""
    shapes = row.literal("tensor_view_shapes")
    if not is_sequence(shapes) or len(shapes) > len(parameters) or any(p.required for p in parameters[len(shapes) :]):
        raise InputError(
            f"tensor_view_shapes must have a shape or None for each of {', '.join(p.name for p in parameters)}; "
            f"got {len(shapes) if is_sequence(shapes) else repr(shapes)}"
        )
    columns = {key: _spread(row.literal(column), len(parameters), column) for column, key in _DESCRIPTOR.items()}
    described = {}
    for position, parameter in enumerate(parameters):
        with about(parameter.name):
            table = {key: items[position] for key, items in columns.items()}
            if parameter.kind is Kind.INPUT_LIST:
                table = {key: _only_member(item, key in _SHAPES) for key, item in table.items()}
            if table["shape"] is None:
                continue
            for key in _SHAPES:
                table[key] = (table[key],) if isinstance(table[key], int) else table[key]  # (64) for (64,)
                table[key] = None if key != "shape" and table[key] in ((), []) else table[key]
            if table["dtype"] is None:
                raise InputError("it has a shape, but no dtype in tensor_dtypes")
            described[parameter.name] = make_entry(table)
    return described


def paths(row: Row, column: str, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Return the files that a manual_*_binaries column gives, by tensor."""
    value = row.literal(column)
    items = list(value) if is_sequence(value) else [value]
    if len(items) > len(parameters):
        raise InputError(f"{column} has {len(items)} items for {len(parameters)} tensors")
    with about(column):
        files = {p.name: _only_member(item, False) for p, item in zip(parameters, items, strict=False)}
        return {name: make_entry({"file": file}).file for name, file in files.items() if file}


def _numbers(value: Any, column: str) -> list[float | None]:
    try:
        return [None if item is None else float(item) for item in (value if is_sequence(value) else [value])]
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{column} must hold numbers, got {value!r:.60}") from None


def _limits(value: Any, column: str) -> list[float | None]:
    limits = _numbers(value, column)
    if not all(limit is None or 0 <= limit < float("inf") for limit in limits):
        raise InputError(f"{column} must be finite and not negative, got {value!r:.60}")
    return limits


def _groups(row: Row, column: str, count: int) -> list[Any]:
    """As `_spread`, for a column whose items are tuples of numbers and may be a single one without brackets."""
    value = row.literal(column)
    return _spread(value if is_sequence(value) and any(map(is_sequence, value)) else [value], count, column)


def ranges(row: Row, parameters: Sequence[Parameter]) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for parameter, item in zip(parameters, _groups(row, "input_data_ranges", len(parameters)), strict=True):
        if is_sequence(item) and any(map(is_sequence, item)):
            item = _only_member(item, True)
        numbers = _numbers(item, "input_data_ranges")
        low, high = [*numbers, None, None][:2]
        limits = [-_DEFAULT_LIMIT if low is None else low, _DEFAULT_LIMIT if high is None else high]
        found[parameter.name] = limits + [number for number in numbers[2:] if number is not None]
    return found


def tolerances(row: Row, outputs: Sequence[str]) -> dict[str, Tolerance]:
    pairs = _groups(row, "precision_tolerances", len(outputs))
    absolutes = _spread(row.literal("absolute_precision"), len(outputs), "absolute_precision")
    found = {}
    for name, pair, absolute in zip(outputs, pairs, absolutes, strict=True):
        rtol, ptol, *_ = [*_limits(pair, "precision_tolerances"), None, None]
        found[name] = Tolerance(rtol, ptol, [*_limits(absolute, "absolute_precision"), None][0])
    return {name: tolerance for name, tolerance in found.items() if tolerance != Tolerance()}


def allowed_socs(row: Row) -> list[str]:
    """Return those of our chips that soc_series allows."""
    named: dict[bool, set[str]] = {False: set(), True: set()}
    for minus, name in re.findall(r"(-?)\s*(\w[\w-]*)", row.cells.get("soc_series", "").replace("None", "")):
        try:
            named[bool(minus)].add(chips.soc_name(name))
        except ValueError:
            named[bool(minus)].add(name)  # a chip that isn't emulated
    return [soc for soc in chips.SOCS if soc not in named[True] and (soc in named[False] or not named[False])]

"""The rows of a TTK csv, and their cells."""

import ast
import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from quantemu import chips
from quantemu.io.errors import InputError, unknown
from quantemu.io.text import read_text
from quantemu.ops.plan import warn

_LARGEST = 64 << 20
ATTRIBUTE_COLUMNS = ("attributes", *(f"attributes{number}" for number in range(1, 10)))
VIEW_COLUMNS = {
    "shape": "tensor_view_shapes",
    "dtype": "tensor_dtypes",
    "format": "tensor_formats",
    "storage_shape": "tensor_storage_shapes",
    "strides": "tensor_view_strides",
    "offset": "tensor_view_offsets",
}
_REQUIRED = ("api_name", "tensor_view_shapes", "tensor_dtypes")
_KERNEL_REQUIRED = ("op_name", "input_shapes", "input_dtypes", "output_shapes", "output_dtypes")
_READ = {
    *(*_KERNEL_REQUIRED, "input_formats", "output_formats", "input_ori_shapes", "output_ori_shapes"),
    *("testcase_name", *_REQUIRED, *ATTRIBUTE_COLUMNS, *VIEW_COLUMNS.values()),
    *("input_data_ranges", "precision_tolerances", "absolute_precision", "is_enabled", "soc_series"),
    "output_tensor_indexes",
    *("manual_tensor_binaries", "manual_input_binaries", "manual_golden_binaries"),
}
_SWITCH = {"": True, "true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class _NonFinite(ast.NodeTransformer):
    """Makes literals of nan, inf and float("inf"), which TTK takes."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id.lower() in ("nan", "inf") else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_float = getattr(node.func, "id", None) == "float" and len(node.args) == 1
        return ast.Constant(float(ast.literal_eval(node.args[0]))) if is_float else node


@dataclass(frozen=True)
class CsvRow:
    line: int
    cells: dict[str, str]  # without the blank ones
    overflow: bool  # whether it has more cells than the header
    ignored: tuple[str, ...]  # the columns that aren't read, where it has a cell

    @property
    def name(self) -> str:
        return self.cells.get("testcase_name", f"line{self.line}")

    @property
    def is_enabled(self) -> bool:
        text = self.cells.get("is_enabled", "")
        if text.lower() not in _SWITCH:
            raise InputError(f"line {self.line}: is_enabled must be True or False, got {text!r}")
        return _SWITCH[text.lower()]

    def literal(self, column: str) -> Any:
        """Return a cell's Python literal. A bare name or path is a string, and a blank is None."""
        text = self.cells.get(column)
        if text is None:
            return None
        if re.fullmatch(r"\d+,\d+(e-?\d+)?", text, re.IGNORECASE):
            raise InputError(f"{column} is {text!r}; write a decimal with a point, and a tuple in brackets")
        try:
            return ast.literal_eval(_NonFinite().visit(ast.parse(text, mode="eval")))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
            if re.match(r"[A-Za-z_./~\\]", text):
                return text
            raise InputError(f"{column} is not a Python literal: {text!r:.100}") from None

    def known_attributes(self, known: Iterable[str], owner: str) -> dict[str, Any]:
        """Merge the columns of attributes; the later win. TTK ignores unknown ones, so only a slip is an error."""
        merged: dict[str, Any] = {}
        names = {name.lower().replace("_", ""): name for name in known}
        for column in self.ignored:
            if name := names.get(column.replace("_", "")):
                warn(f"the column {column} is ignored; to set {name}, put it in the column attributes")
        for column in ATTRIBUTE_COLUMNS:
            table = self.literal(column) or {}
            if not isinstance(table, dict):
                raise InputError(f"{column} must be a dict, got {table!r:.60}")
            merged |= table
        for key in [key for key in merged if key not in names.values()]:
            for near in get_close_matches(str(key).lower().replace("_", ""), names, n=1, cutoff=0.7):
                raise InputError(f"unknown attribute {key!r}; did you mean {names[near]!r}?")
            warn(f"{self.name}: the attribute {key!r} is ignored, since {owner} has no such parameter")
            del merged[key]
        return merged

    def socs(self) -> list[str]:
        """Return those of our chips that soc_series allows."""
        named: dict[bool, set[str]] = {False: set(), True: set()}
        for minus, name in re.findall(r"(-?)\s*(\w[\w-]*)", self.cells.get("soc_series", "").replace("None", "")):
            try:
                named[bool(minus)].add(chips.soc_name(name))
            except ValueError:
                named[bool(minus)].add(name)  # a chip that isn't emulated
        return [soc for soc in chips.SOCS if soc not in named[True] and (soc in named[False] or not named[False])]


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _check_header(columns: list[str]) -> None:
    is_kernel = "op_name" in columns and "api_name" not in columns
    for column in columns:
        if column in _READ and columns.count(column) > 1:
            raise InputError(f"the column {column} appears twice")
        # TTK has many columns that don't matter here, so only one that is a slip away from ours is an error.
        for near in (
            ()
            if column in _READ or "_ori_" in column
            else get_close_matches(column, _READ - set(columns), n=1, cutoff=0.9)
        ):
            raise unknown("column", column, [near])
    for column in _KERNEL_REQUIRED if is_kernel else _REQUIRED:
        if column not in columns:
            raise InputError(f"the column {column} is missing")


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and the lines after it. The delimiter is the one that sets the column of names apart."""
    lines = text.split("\n")
    for above, line in enumerate(lines):
        for delimiter in ",;\t" if "testcase" in line.lower() else "":
            if "testcase_name" in (_column(cell.strip('" ')) for cell in line.split(delimiter)):
                rest = io.StringIO("\n".join(lines[above:]))
                reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    yield from ((above + reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
                except csv.Error as error:
                    raise InputError(f"line {above + reader.line_num}: {error}; check the double quotes") from None
                return
    raise InputError(
        "no line has the column testcase_name between commas, semicolons or tabs, so this is not a TTK csv"
    )


def read_rows(path: Path, encoding: str | None) -> list[CsvRow]:
    # A remark may be in any encoding. A cell that is read and isn't in the right one is an error.
    (_, header), *lines = _lines(read_text(path, _LARGEST, encoding, errors="replace"))
    columns = list(map(_column, header))
    _check_header(columns)
    rows = []
    for line, cells in lines:
        if cells == header or not any(cells) or cells[0].startswith("#"):
            continue
        if sum(map(bool, cells)) == 1 and "((" not in max(cells):  # a heading
            continue
        if "((" in cells[0] and columns[0] == "testcase_name" and re.search("[,;\t]", cells[0]):
            raise InputError(f"line {line}: the whole row is in its first cell; separate its cells as the header's are")
        given = {column: cell for column, cell in zip(columns, cells, strict=False) if cell}
        filled = {column: cell for column, cell in given.items() if column in _READ}
        if any("\ufffd" in cell for cell in filled.values()):
            read_text(path, _LARGEST, encoding)
        rows.append(CsvRow(line, filled, any(cells[len(columns) :]), tuple(given.keys() - filled)))
    return rows

"""The rows of a TTK csv."""

import ast
import csv
import io
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from quantemu.io.errors import InputError, unknown
from quantemu.io.text import read_text

_LARGEST = 64 << 20
_REQUIRED = ("testcase_name", "api_name", "tensor_view_shapes", "tensor_dtypes")
ATTRIBUTE_COLUMNS = ("attributes", *(f"attributes{number}" for number in range(1, 10)))
_READ = (
    *ATTRIBUTE_COLUMNS,
    *_REQUIRED,
    *("tensor_formats", "tensor_storage_shapes", "tensor_view_strides", "tensor_view_offsets"),
    *("input_data_ranges", "precision_tolerances", "absolute_precision", "is_enabled", "soc_series"),
    *("manual_tensor_binaries", "manual_input_binaries", "manual_golden_binaries"),
)
# The header is the first line with the column of names, and the separator is whatever stands next to that.
_HEADER = re.compile(r"""^(?:.*([,;\t|]))?[ "]*testcase[_ -]?name[ "]*([,;\t|])?.*$""", re.IGNORECASE | re.MULTILINE)
# An operator's name between separators and then a tuple, unlike a remark that mentions the operator.
_WHOLE_ROW = re.compile(r"""(^|[,;\t|])[ "]*aclnn\w+[ "]*[,;\t|].*\([ (]*\d""", re.MULTILINE)
_SWITCH = {"": True, "true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class _NonFinite(ast.NodeTransformer):
    """Makes literals of nan, inf and float("inf"), which TTK takes."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id.lower() in ("nan", "inf") else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_float = getattr(node.func, "id", None) == "float" and len(node.args) == 1
        return ast.Constant(float(ast.literal_eval(node.args[0]))) if is_float else node


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]  # without the blank ones
    overflow: bool  # whether it has more cells than the header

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


def _columns(header: list[str]) -> list[str]:
    columns = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
    if "op_name" in columns and "api_name" not in columns:
        raise InputError("it has op_name in place of api_name, so it holds kernel cases; only aclnn cases can be run")
    for column in _READ:
        if columns.count(column) > 1:
            raise InputError(f"the column {column} appears twice")
    for column in set(columns) - set(_READ):
        # TTK has many columns that don't matter here, so only one that is a slip away from ours is an error.
        for near in get_close_matches(column, set(_READ) - set(columns), n=1, cutoff=0.9):
            raise unknown("column", column, [near])
    for column in _REQUIRED:
        if column not in columns:
            raise InputError(f"the column {column} is missing")
    return columns


def read_rows(path: Path, encoding: str | None) -> list[Row]:
    text = read_text(path, _LARGEST, encoding)
    header = _HEADER.search(text)
    if header is None:
        raise InputError("no line has the column testcase_name, so this is not a TTK csv")
    above = text.count("\n", 0, header.start())
    delimiter = header[2] or header[1] or ","
    reader = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        names = next(reader)
        columns = _columns(names)
        for cells in reader:
            filled = {column: cell.strip() for column, cell in zip(columns, cells, strict=False) if cell.strip()}
            if any(_WHOLE_ROW.search(cell.partition("\n")[2]) for cell in cells):
                raise csv.Error("a double quote is never closed, and takes in the rows after it")
            if cells == names or not filled or cells[0].lstrip().startswith("#"):
                continue
            if _WHOLE_ROW.search(cells[0]):
                raise csv.Error(f"the whole row is in its first cell; separate its cells with {delimiter!r}")
            if len(filled) > 1:  # a lone cell is a heading
                rows.append(Row(above + reader.line_num, filled, any(map(str.strip, cells[len(columns) :]))))
    except csv.Error as error:
        raise InputError(f"line {above + reader.line_num}: {error}") from None
    return rows

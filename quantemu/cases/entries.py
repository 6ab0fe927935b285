"""What a user says of one tensor, in a case file or after --tensor."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from quantemu.cases.attributes import is_int, is_ints
from quantemu.formats import DType, Format
from quantemu.io import with_home as with_home
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, about, unknown
from quantemu.layouts import Shape

_MOST_AXES = 16
FORMATS = {label.name.removeprefix("ACL_FORMAT_"): label for label in Format} | {"NZ": Format.ACL_FORMAT_FRACTAL_NZ}


@dataclass(frozen=True)
class Entry:
    """None is something left unsaid."""

    # Where the elements are, and how they lie there.
    file: Path | None = None
    key: str | None = None
    values: Any = None
    layout: str | None = None  # "device" or "logical"; a TTK file's is "storage", the device's in a shape that fits
    swap_axes: bool | None = None
    packed: bool | None = None
    dump: Path | None = None
    # The descriptor that the operator is given.
    dtype: DType | None = None
    shape: Shape | None = None
    format: Format | None = None
    transposed: bool | None = None
    strides: Shape | None = None
    offset: int | None = None
    storage_shape: Shape | None = None

    def updated(self, other: "Entry") -> "Entry":
        """Put another file in this entry's place. What was said of the old file holds for one of the same form."""
        same_form = self.file is not None and other.file is not None and self.file.suffix == other.file.suffix
        kept = self if same_form else replace(self, key=None, values=None, layout=None, swap_axes=None, packed=None)
        if other.transposed is not None or other.strides is not None:
            kept = replace(kept, transposed=None, strides=None)
        return replace(kept, **{name: value for name, value in vars(other).items() if value is not None})


DESCRIPTOR_KEYS = ("dtype", "shape", "format", "transposed", "strides", "offset", "storage_shape")
INPUT_KEYS = tuple(field.name for field in fields(Entry) if field.name != "dump")
OUTPUT_KEYS = ("file", "dump", *DESCRIPTOR_KEYS)


def find_format(name: object) -> Format:
    try:
        return FORMATS[str(name).strip().upper().removeprefix("ACL_FORMAT_")]
    except KeyError:
        raise unknown("format", name, ["ND", "NZ", *FORMATS]) from None


def _checker(wanted: str, test: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not test(value):
            raise InputError(f"must be {wanted}, got {value!r:.60}")
        return convert(value)

    return check


def _is_path(value: object) -> bool:
    return isinstance(value, Path) or (isinstance(value, str) and value != "" and value.isprintable())


_PATH = _checker("a file name (write / between folders)", _is_path, Path)
_BOOL = _checker("true or false", lambda value: isinstance(value, bool), bool)
_SHAPE = _checker(
    f"a list of up to {_MOST_AXES} sizes, such as [16, 256]",
    lambda value: is_ints(value) and len(value) <= _MOST_AXES and min(value, default=0) >= 0,
    tuple,
)
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "file": _PATH,
    "dump": _PATH,
    "key": _checker("a string", lambda value: isinstance(value, str), str),
    "values": lambda value: value,
    "layout": _checker('"device" or "logical"', lambda value: value in ("device", "logical"), str),
    "swap_axes": _BOOL,
    "packed": _BOOL,
    "dtype": find_dtype,
    "shape": _SHAPE,
    "format": find_format,
    "transposed": _BOOL,
    "strides": _checker("a list of integers", is_ints, tuple),
    "offset": _checker("an integer from 0", lambda value: is_int(value) and value >= 0, int),
    "storage_shape": _SHAPE,
}


def make_entry(table: Mapping[str, Any], keys: tuple[str, ...] = INPUT_KEYS) -> Entry:
    """Check a table of the given keys. A value of None counts as unsaid."""
    checked = {}
    for key, value in table.items():
        if key not in keys:
            raise unknown("key", key, keys)
        if value is not None:
            with about(key):
                checked[key] = _CHECKS[key](value)
    for first, second in (("file", "values"), ("transposed", "strides")):
        if first in checked and second in checked:
            raise InputError(f"give {first} or {second}, not both")
    return Entry(**checked)


def _typed(key: str, text: str) -> Any:
    if key in ("shape", "strides", "storage_shape") and re.fullmatch(r"-?\d{1,20}(x-?\d{1,20})*", text):
        return [int(size) for size in text.split("x")]
    if key == "offset" and re.fullmatch(r"\d{1,20}", text):
        return int(text)
    return text if key == "key" else {"true": True, "false": False}.get(text.lower(), text)


def parse_entry(text: str) -> Entry:
    """Read `FILE[:KEY][,key=value...]`, in which a shape is written as 16x256."""
    table: dict[str, Any] = {}
    while not os.path.exists(text) and (setting := re.fullmatch(r"(.+),\s*(\w+)=([^,/]*)", text)):
        text, key, value = setting.groups()
        table[key] = _typed(key, value)
    file, colon, key = text.rpartition(":")
    if colon and not os.path.exists(text) and with_home(file).exists():
        text, table["key"] = file, key
    entry = make_entry({**table, "file": text}, tuple(key for key in INPUT_KEYS if key != "values"))
    assert entry.file is not None
    return replace(entry, file=with_home(entry.file))

"""Cases of the vendor's ops-test-kit (TTK): a csv that describes them, and a data folder for each."""

import shlex
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from quantemu.cases.attributes import chosen_soc
from quantemu.cases.case import Case, folder_name
from quantemu.cases.case_spec import LazyCase, Overrides, selected
from quantemu.cases.ttk.data import folder_names, is_data_folder, nearby_folders
from quantemu.cases.ttk.rows import load_row
from quantemu.cases.ttk.table import CsvRow, read_rows
from quantemu.io.errors import InputError, about

__all__ = ["find_csv", "find_rows", "is_data_folder"]


def _load(path: Path, row: CsvRow, overrides: Overrides, alone: bool, nearby: Callable[[], dict[str, Path]]) -> Case:
    with about(f"line {row.line} ({row.name})"):
        case = load_row(path, row, overrides, alone)
        for name in folder_names(row.name) if case.seeded else ():
            if folder := nearby().get(name.lower()):
                options = shlex.join(["--data", str(folder), "--case", row.name])
                raise InputError(f"{folder} looks like its data; to use it, pass {options}")
        return case


def _skip_reason(row: CsvRow, soc: str | None) -> str | None:
    if not row.is_enabled:
        return "is_enabled is false"
    allowed = row.socs()
    if not allowed or (soc and soc not in allowed):
        return f"soc_series is {row.cells['soc_series']}"
    return None


def find_rows(path: Path, select: str | None, overrides: Overrides) -> list[LazyCase]:
    """A row that is asked for by its exact name is never skipped."""
    rows = read_rows(path, overrides.encoding)
    nearby = cache(partial(nearby_folders, path, rows[0].name if len(rows) == 1 else None))
    names = set(selected([row.name for row in rows], select, "case"))
    rows = [row for row in rows if row.name in names]
    seen: dict[str, CsvRow] = {}
    for row in rows:
        other = seen.setdefault(folder_name(row.name), row)
        if other.cells != row.cells:
            raise InputError(f"lines {other.line} and {row.line} are both named {row.name!r}; rename one")
    soc = chosen_soc(overrides.soc)
    return [
        LazyCase(
            row.name,
            partial(_load, path, row, overrides, len(seen) == 1, nearby),
            None if row.name == select else _skip_reason(row, soc),
        )
        for row in seen.values()
    ]


def find_csv(folder: Path, encoding: str | None) -> tuple[Path, str | None]:
    """Return the csv that describes a data folder, and the row's name. It may lie in the folder or two above."""
    name = folder.resolve().name
    for place in (folder, *folder.resolve().parents[:2]):
        matches = []
        for path in sorted(place.glob("*.csv")):
            try:
                names = [row.name for row in read_rows(path, encoding)]
            except (InputError, OSError):
                continue  # some other table
            own = next((row for row in names if name in folder_names(row)), None)
            if own or (place == folder and len(names) == 1):
                matches.append((path, own))
        if len(matches) > 1:
            raise InputError(f"{matches[0][0]} and {matches[1][0]} both describe it; name one, with --data {folder}")
        if matches:
            return matches[0]
    raise InputError(
        f"TTK data has no shapes, and no csv nearby has a case {name!r}; name the csv, with --data {folder}"
    )

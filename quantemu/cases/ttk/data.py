"""TTK's data folders, whose file names carry a position and a dtype."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from quantemu.cases.case import folder_name
from quantemu.cases.labels import TTK_NAME
from quantemu.cases.ttk.columns import Members
from quantemu.io.errors import InputError, listing


def folder_names(name: str) -> list[str]:
    """Return the names that a row's data folder may have: TTK's, then the row's own."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._") or "case"
    if safe != name or len(name) > 120:
        safe = f"{safe[:96]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return [safe, folder_name(name)]


def _files_of(folder: Path, kind: str) -> dict[int, Path | None]:
    """Return a folder's "input" or "golden" files by position. None marks an absent tensor."""
    found: dict[int, Path | None] = {}
    for path in sorted(folder.iterdir()):
        if (match := TTK_NAME.fullmatch(path.name)) and match[1] == kind:
            if int(match[2]) in found:
                raise InputError(f"{folder} has more than one file for {kind} {match[2]}; keep one")
            found[int(match[2])] = None if match[3].lower() == "none" else path
    return found


def input_files(folder: Path, members: Members, lists: Collection[str]) -> dict[str, Path]:
    """Return the files of a row's tensors. Each takes a position, and so does an absent one."""
    files, found, position = _files_of(folder, "input"), dict[str, Path](), 0
    spare = max(files, default=0) + 1 - sum(max(len(names), 1) for names in members.values())
    for parameter, names in members.items():
        if not names and (file := files.get(position)):
            if parameter not in lists or spare >= 0:
                raise InputError(f"the csv has no {parameter}, but {file} is in its position")
            continue  # an empty list may take no position
        found |= {name: file for index, name in enumerate(names, position) if (file := files.get(index))}
        position += max(len(names), 1)
    for file in (file for index, file in files.items() if file and index >= position):
        raise InputError(f"the csv has only {position} tensors, but there is {file}")
    return found


def golden_files(folder: Path, outputs: Sequence[str], inputs: int) -> dict[str, Path]:
    files = _files_of(folder, "golden")
    first = inputs if 0 not in files and max(files, default=0) >= len(outputs) else 0
    for position, file in files.items():
        if file and not first <= position < first + len(outputs):
            raise InputError(f"the row's only outputs are {listing(outputs)}, but there is {file}")
    return {name: file for position, name in enumerate(outputs, first) if (file := files.get(position))}


def row_folder(csv: Path, name: str, root: Path | None, alone: bool) -> Path | None:
    """Return a row's data folder. `alone` says that no other row is wanted, so that `root` itself can be it."""
    names = folder_names(name)
    roots = [csv.parent, csv.parent / "manual_data"] if root is None else [root]
    for folder in (parent / child for parent in roots for child in names):
        if is_data_folder(folder):
            return folder
    if root is None or (is_data_folder(root) and (alone or root.resolve().name in names)):
        return root
    raise InputError(f"{root / names[0]} is not a folder of input_<i>_<dtype> files")


def nearby_folders(csv: Path, only_row: str | None) -> dict[str, Path]:
    """Return the data folders that a csv may be meant to have, by the names of their rows in lower case."""
    below = [folder for folder in csv.parent.glob("*/") if not any(folder.glob("*.csv"))]
    folders = {
        path.name.lower(): path for folder in below for path in (*folder.glob("*/"), folder) if _has_inputs(path)
    }
    return folders | ({folder_name(only_row).lower(): csv.parent} if only_row and _has_inputs(csv.parent) else {})


def _has_inputs(folder: Path) -> bool:
    return any(TTK_NAME.fullmatch(path.name) for path in folder.glob("input_*"))


def is_data_folder(folder: Path) -> bool:
    """Whether a folder has files that are named as TTK's, or nearly so."""
    return os.path.isdir(folder) and any(re.match(r"(?i)(input|golden)_?\d", path.name) for path in folder.iterdir())

"""TTK's data folders, whose file names carry a position and a dtype."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from math import prod
from pathlib import Path

from quantemu.cases.case import folder_name
from quantemu.cases.specs import InputSpec
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.ttk.columns import Members
from quantemu.formats import ELEMENTS, INT8, INT64, UINT8, UINT64, DType
from quantemu.io.arrays import is_raw
from quantemu.io.dtypes import dtype_name, find_dtype, is_integer
from quantemu.io.errors import InputError

_NAME = re.compile(r"(input|golden)_(\d+)_(\w+?)(?:__shape_(\w*))?\.(bin|npy|pt)")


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
        if (match := _NAME.fullmatch(path.name)) and match[1] == kind:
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


def is_data_folder(folder: Path) -> bool:
    """Whether a folder has files that are named as TTK's, or nearly so."""
    return os.path.isdir(folder) and any(re.match(r"(?i)(input|golden)_?\d", path.name) for path in folder.iterdir())


def named_dtype(path: Path) -> DType | None:
    return find_dtype(match[3]) if (match := _NAME.fullmatch(path.name)) else None


def informed(spec: InputSpec, tensor: CaseTensor) -> InputSpec:
    """Hold a file that is named in TTK's way to the dtype and shape in its name. Tell its packing from its size."""
    match = spec.file and _NAME.fullmatch(spec.file.name)
    if not match or spec.file is None:
        return spec
    named = find_dtype(match[3])
    as_bytes = named in (INT8, UINT8) and tensor.bits <= 8 and (named is UINT8 or tensor.bits == 4)
    # Only raw bytes and the 8-bit and 4-bit types of a .npy file don't say for themselves what they are.
    untyped = is_raw(spec.file) or (ELEMENTS[named].bits <= 8 and not is_integer(named))
    if untyped and named is not tensor.dtype and not as_bytes and {named, tensor.dtype} != {INT64, UINT64}:
        raise InputError(f"the name {spec.file.name} says {dtype_name(named)}, but the tensor is {tensor}")
    if match[4]:
        shapes = [tensor.shape, tensor.buffer_shape]
        shapes += [(*shape[:-1], (shape[-1] + 1) // 2) for shape in shapes if shape and tensor.bits == 4]
        sizes = [size for size in match[4].split("x") if size not in ("1", "scalar")]
        if sizes not in [[str(size) for size in shape if size != 1] for shape in shapes]:
            raise InputError(f"the name {spec.file.name} says the shape {match[4]}, but the tensor is {tensor}")
    if tensor.bits == 4 and spec.packed is None and is_raw(spec.file):
        return spec.but(packed=spec.file.stat().st_size != prod(tensor.buffer_shape))
    return spec

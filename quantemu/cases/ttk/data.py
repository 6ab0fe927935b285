"""TTK's data folders, whose file names carry a position and a dtype."""

import hashlib
import os
import re
from dataclasses import replace
from math import prod
from pathlib import Path

from quantemu.cases.case import folder_name
from quantemu.cases.entries import Entry
from quantemu.cases.tensors import CaseTensor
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


def files_of(folder: Path, kind: str) -> dict[int, Path | None]:
    """Return a folder's "input" or "golden" files by position. None marks an absent tensor."""
    found: dict[int, Path | None] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and match[1] == kind:
            if int(match[2]) in found:
                raise InputError(f"{folder} has more than one file for {kind} {match[2]}; keep one")
            found[int(match[2])] = None if match[3].lower() == "none" else path
    return found


def is_data_folder(folder: Path) -> bool:
    """Whether a folder has files that are named as TTK's, or nearly so."""
    return os.path.isdir(folder) and any(re.match(r"(?i)(input|golden)_?\d", path.name) for path in folder.iterdir())


def named_dtype(path: Path) -> DType | None:
    return find_dtype(match[3]) if (match := _NAME.fullmatch(path.name)) else None


def informed(entry: Entry, tensor: CaseTensor) -> Entry:
    """Hold a file that is named in TTK's way to the dtype and shape in its name. Tell its packing from its size."""
    match = entry.file and _NAME.fullmatch(entry.file.name)
    if not match or entry.file is None:
        return entry
    named = find_dtype(match[3])
    as_bytes = named in (INT8, UINT8) and tensor.bits <= 8 and (named is UINT8 or tensor.bits == 4)
    # Only raw bytes and the 8-bit and 4-bit types of a .npy file don't say for themselves what they are.
    untyped = is_raw(entry.file) or (ELEMENTS[named].bits <= 8 and not is_integer(named))
    if untyped and named is not tensor.dtype and not as_bytes and {named, tensor.dtype} != {INT64, UINT64}:
        raise InputError(f"the name {entry.file.name} says {dtype_name(named)}, but the tensor is {tensor}")
    if match[4]:
        shapes = [tensor.shape, tensor.buffer_shape]
        shapes += [(*shape[:-1], (shape[-1] + 1) // 2) for shape in shapes if shape and tensor.bits == 4]
        sizes = [size for size in match[4].split("x") if size not in ("1", "scalar")]
        if sizes not in [[str(size) for size in shape if size != 1] for shape in shapes]:
            raise InputError(f"the name {entry.file.name} says the shape {match[4]}, but the tensor is {tensor}")
    if tensor.bits == 4 and entry.packed is None and is_raw(entry.file):
        return replace(entry, packed=entry.file.stat().st_size != prod(tensor.buffer_shape))
    return entry

"""TTK's data folders, whose file names carry a position and a dtype."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path

from quantemu.cases.entries import Entry
from quantemu.cases.tensors import CaseTensor
from quantemu.formats import ELEMENTS, INT8, INT64, UINT8, UINT64
from quantemu.io.arrays import is_raw
from quantemu.io.dtypes import dtype_name, find_dtype
from quantemu.io.errors import InputError

_NAME = re.compile(r"(input|golden)_(\d+)_(\w+?)(__shape_\w*)?\.(bin|npy|pt)")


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
    return folder.is_dir() and any(_NAME.fullmatch(path.name) for path in folder.iterdir())


def informed(entry: Entry, tensor: CaseTensor) -> Entry:
    """Hold a raw file that is named in TTK's way to the dtype in its name, and tell its packing from its size."""
    match = entry.file and _NAME.fullmatch(entry.file.name)
    if not match or entry.file is None or not is_raw(entry.file):
        return entry
    named = find_dtype(match[3])
    as_bytes = named in (INT8, UINT8) and tensor.bits <= 8
    if named is not tensor.dtype and not as_bytes and {named, tensor.dtype} != {INT64, UINT64}:
        raise InputError(f"the name {entry.file.name} says {dtype_name(named)}, but the tensor is {tensor}")
    if ELEMENTS[tensor.dtype].bits == 4 and entry.packed is None:
        return replace(entry, packed=entry.file.stat().st_size != prod(tensor.buffer_shape))
    return entry

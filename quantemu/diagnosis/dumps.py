"""The ways to name a case's dumped outputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case, CaseError, CaseTensor, read_dump
from quantemu.cases.case import StrPath
from quantemu.cases.entries import parse_entry
from quantemu.cases.errors import about, listing, unknown
from quantemu.cases.writing import FORMS

Dump = StrPath | NDArray[Any] | CaseTensor
# By output name, in the outputs' order, or a folder with a file named after each output.
Dumps = Dump | Sequence[Dump] | Mapping[str, Dump]


def _in_folder(case: Case, folder: Path) -> dict[str, Dump]:
    found: dict[str, Dump] = {}
    for name in case.outputs:
        names = {case.result_names.get(name, f"{name}.bin"), *(f"{name}.{form}" for form in FORMS)}
        files = sorted(file for file in names if (folder / file).exists())
        if len(files) != 1:
            seen = f"both {listing(files)}" if files else f"no {name}.bin, .npy, .safetensors or .pt"
            raise CaseError(f"{folder} has {seen}; name the file of the output {name}")
        found[name] = folder / files[0]
    return found


def name_dumps(case: Case, dumps: Dumps | None) -> dict[str, Dump]:
    """Return the dumps by output name. None stands for those that came with the case."""
    if dumps is None:
        dumps = case.dumps
    if not isinstance(dumps, Mapping):
        listed: list[Any] = list(dumps) if isinstance(dumps, list | tuple) else [dumps]
        if len(listed) > len(case.outputs):
            raise CaseError(f"got {len(listed)} dumps, but the case's only outputs are {listing(case.outputs)}")
        if len(listed) == 1 and isinstance(listed[0], str | os.PathLike) and Path(listed[0]).is_dir():
            return _in_folder(case, Path(listed[0]))
        dumps = dict(zip(case.outputs, listed, strict=False))
    if not dumps:
        raise CaseError(f"there is no dump to compare; name a file for {listing(case.outputs)}")
    for name in dumps.keys() - case.outputs:
        raise unknown("output", name, case.outputs)
    return dict(dumps)


def files_of(dumps: Mapping[str, Dump]) -> list[Path]:
    files = (parse_entry(dump).file if isinstance(dump, str) else dump for dump in dumps.values())
    return [Path(file) for file in files if isinstance(file, os.PathLike)]


def load_dump(case: Case, name: str, dump: Dump) -> CaseTensor:
    if isinstance(dump, str | os.PathLike):
        return read_dump(case, name, dump)
    like = case.outputs[name]
    with about(name):
        if isinstance(dump, np.ndarray):
            return like.with_array(dump)
        if not isinstance(dump, CaseTensor):
            raise CaseError(f"a dump must be a file, a NumPy array or a CaseTensor, got {type(dump).__name__}")
        if (dump.dtype, dump.shape) != (like.dtype, like.shape) or dump.data is None:
            raise CaseError(f"the dump must hold {like}, got {dump}{' with no data' if dump.data is None else ''}")
    return dump

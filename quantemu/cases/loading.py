"""Finding the cases that a path holds, and reading dumps of their outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantemu.cases import reading
from quantemu.cases.case import Case, StrPath
from quantemu.cases.case_file import CASE_FILE, read_case_file
from quantemu.cases.drafts import Changes, Loader
from quantemu.cases.entries import Entry, parse_entry
from quantemu.cases.errors import CaseError, about, unknown
from quantemu.cases.tensors import CaseTensor


def _loaders(path: Path, changes: Changes) -> dict[str, Loader]:
    path.stat()
    if path.is_dir():
        path = path / CASE_FILE
    draft = read_case_file(path)
    return {draft.name: draft.load}


def _entry(source: StrPath) -> Entry:
    return parse_entry(source) if isinstance(source, str) else Entry(file=Path(source))


def load_case(
    path: StrPath,
    *,
    select: str | None = None,
    soc: str | None = None,
    options: Mapping[str, Any] | None = None,
    tensors: Mapping[str, StrPath] | None = None,
    data: StrPath | None = None,
) -> Case:
    changes = Changes(soc, options or {}, {n: _entry(s) for n, s in (tensors or {}).items()}, data and Path(data))
    with about(path):
        (load,) = _loaders(Path(path), changes).values()
        return load(changes)


def read_tensor(source: StrPath, like: CaseTensor, name: str = "") -> CaseTensor:
    """Return `like` with the data of a file. A string may go on as `FILE:KEY,key=value`; `name` is the default key."""
    entry = _entry(source)
    assert entry.file is not None
    with about(entry.file):
        if reading.is_raw(entry.file):
            return reading.read_raw(entry, like)
        return reading.fit(reading.read_stored(entry, name), like, entry)


def read_dump(case: Case, name: str, source: StrPath | None = None) -> CaseTensor:
    """Read a file as the output `name` of a case. With no file, read the one that came with the case."""
    if name not in case.outputs:
        raise unknown("output", name, case.outputs)
    with about(name):
        if source is None and name not in case.dumps:
            raise CaseError("the case came with no dump of it; name a file")
        return read_tensor(case.dumps[name] if source is None else source, case.outputs[name], name)

"""Saved outputs. Each file has a record beside it that says what computed it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import quantemu
from quantemu.cases.atomic import refuse_to_replace, write_files
from quantemu.cases.case import Case, StrPath, folder_name
from quantemu.cases.case_file import CASE_FILE, attribute_table, case_files, descriptor_table
from quantemu.cases.errors import CaseError, about
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.text import read_text
from quantemu.cases.writing import encode_tensor, suffix_of
from quantemu.chips import Options

VERSION = 1
_KIND = "quantemu-result"
_LARGEST = 1 << 20


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _record(case: Case, name: str, content: bytes) -> bytes:
    record = {
        "kind": _KIND,
        "version": VERSION,
        "quantemu": quantemu.__version__,
        "case": case.name,
        "operator": case.operator,
        "soc": case.soc,
        "options": Options(**case.options)._asdict(),
        # JSON has no infinity or NaN.
        "attributes": json.loads(json.dumps(attribute_table(case)), parse_constant=str),
        "inputs": {key: descriptor_table(t) | {"sha256": _digest(t.data)} for key, t in case.inputs.items()},
        "output": {"name": name, **descriptor_table(case.outputs[name]), "sha256": _digest(content)},
    }
    return json.dumps(record, indent=2).encode() + b"\n"


def read_record(path: StrPath) -> dict[str, Any]:
    """Return the record of a saved output, given the output's file or the record's."""
    file = Path(path) if Path(path).suffix == ".json" else record_path(Path(path))
    with about(file):
        try:
            record = json.loads(read_text(file, _LARGEST))
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict) or record.get("kind") != _KIND or not isinstance(record.get("output"), dict):
            raise CaseError("this is not the record of a saved output")
        if record.get("version") != VERSION:
            raise CaseError(
                f"it has version {record.get('version')}, but this release reads {VERSION}; upgrade quantemu"
            )
    return record


def _is_earlier_result(path: Path) -> bool:
    """Whether a file and its record are as `save_results` left them, so that replacing them loses nothing."""
    try:
        digest = read_record(record_path(path))["output"].get("sha256")
    except CaseError:
        return False
    return not path.exists() or (path.is_file() and digest == _digest(path.read_bytes()))


def default_folder(case: Case) -> Path:
    """Return `golden` beside a case.toml, and `golden/<name>` beside any other file that describes a case."""
    if case.files and case.files[0].name == CASE_FILE:
        return case.files[0].parent / "golden"
    return (case.files[0].parent if case.files else Path()) / "golden" / folder_name(case.name)


def save_results(
    case: Case,
    outputs: Mapping[str, CaseTensor],
    folder: StrPath | None = None,
    *,
    form: str | None = None,
    force: bool = False,
) -> dict[str, Path]:
    """Write what `case.run()` returned, and return the files by output name.

    Without `form`, a file has the name that the case gives it, or else is a .bin. An earlier result is replaced,
    another file only with `force`, and one of the case's own files never. If inputs were made up, they are saved too.
    """
    folder = default_folder(case) if folder is None else Path(folder)
    contents = {folder / name: content for name, content in case_files(case).items()} if case.seeded else {}
    if not force:
        refuse_to_replace(contents)
    paths: dict[str, Path] = {}
    for name, tensor in outputs.items():
        path = folder / case.result_names.get(name, f"{name}.bin")
        path = paths[name] = path.with_suffix(suffix_of(form)) if form else path
        content = encode_tensor(tensor, name, path.suffix)
        files = {record_path(path): _record(case, name, content), path: content}
        if {file.name.lower() for file in files} & {file.name.lower() for file in contents}:
            raise CaseError(f"{name} and another tensor would both be written to {path}")
        if not force and not _is_earlier_result(path):
            refuse_to_replace(dict(reversed(files.items())), keep=case.files)
        contents |= files
    write_files(contents, replace=True, keep=case.files)
    return paths

"""Saved outputs. Each file has a record beside it that says what computed it."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import quantemu
from quantemu.cases.case import Case, folder_name
from quantemu.cases.case_file import CASE_FILE, attribute_table, case_files, descriptor_table
from quantemu.cases.records import ResultRecord, read_record, record_path
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.writing import encode_tensor, suffix_of
from quantemu.chips import Options
from quantemu.io import StrPath
from quantemu.io.atomic import Content, refuse_to_touch, write_files
from quantemu.io.errors import InputError, about


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _inputs(case: Case) -> dict[str, Any]:
    return {name: descriptor_table(tensor) | {"sha256": _digest(tensor.data)} for name, tensor in case.inputs.items()}


def _source(case: Case, folder: Path) -> str | None:
    """Return the way from a result to the file that describes its case, which stays true if both move together."""
    return Path(os.path.relpath(case.files[0].resolve(), folder.resolve())).as_posix() if case.files else None


def _record(case: Case, name: str, path: Path, content: Content, beside: Mapping[Path, Content]) -> dict[str, Any]:
    return {
        "kind": "quantemu-result",
        "version": ResultRecord.VERSION,
        "quantemu": quantemu.__version__,
        "case": case.name,
        "source": _source(case, path.parent),
        "operator": case.operator,
        "soc": case.soc,
        "options": Options(**case.options)._asdict(),
        # JSON has no infinity or NaN.
        "attributes": json.loads(json.dumps(attribute_table(case)), parse_constant=str),
        "inputs": _inputs(case),
        "seeded": list(case.seeded),
        "files": {path.name: _digest(content) for path, content in beside.items()},
        "output": {"name": name, **descriptor_table(case.outputs[name]), "sha256": _digest(content)},
    }


def _is_same_case(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether two records are of one case, which may have been edited since, or else of the very same call."""
    keys = ["operator", "attributes", "inputs"]
    if old.get("source") and new["source"]:
        if old["source"] == new["source"] and (old["case"] == new["case"] or new["source"].endswith(".toml")):
            return True
        keys += ["soc", "options"]
    elif new["source"] == f"../{CASE_FILE}" and old["case"] == new["case"]:
        return True
    same_output = {**old["output"], "sha256": ""} == {**new["output"], "sha256": ""}
    return same_output and all(old[key] == new[key] for key in keys)


def _written_before(path: Path, new: Mapping[str, Any]) -> set[Path]:
    """Return the files that an earlier run of a case left for an output, unless they have changed since."""
    try:
        record = read_record(record_path(path))
    except InputError:
        return set()
    if not _is_same_case(record, new):
        return set()
    beside = record["files"]
    digests = {path.parent / name: digest for name, digest in beside.items()} | {path: record["output"].get("sha256")}
    return {record_path(path)} | {
        f for f, digest in digests.items() if f.is_file() and _digest(f.read_bytes()) == digest
    }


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

    Without `form`, a file has the name that the case gives it, or else is a .bin. An earlier result of the case is
    replaced, another file only with `force`, and one of the case's own files never. If inputs were made up, the whole
    case is saved too.
    """
    folder = default_folder(case) if folder is None else Path(folder)
    beside = (
        {folder / name: content for name, content in case_files(case).items()}
        if case.seeded and not case.declared
        else {}
    )
    contents, paths, ours = dict(beside), {}, set()
    for name, tensor in outputs.items():
        path = folder / case.result_names.get(name, f"{name}.bin")
        path = paths[name] = path.with_suffix(suffix_of(form)) if form else path
        with about(name):
            content = encode_tensor(tensor, name, path.suffix)
        if path.name.lower() in {file.name.lower() for file in contents}:
            raise InputError(f"{name} and another tensor would both be written to {path}")
        record = _record(case, name, path, content, beside)
        contents |= {path: content, record_path(path): json.dumps(record, indent=2).encode() + b"\n"}
        ours |= _written_before(path, record)
    refuse_to_touch(contents, case.files)
    for path in contents:
        # Even one with the same bytes, which may be a device's: with a record beside it, the next run would replace it.
        if not force and path not in ours and os.path.lexists(path):
            raise InputError(f"{path} is not an earlier result of this case; write somewhere else, or use --force")
    write_files(contents, replace=True)
    return paths

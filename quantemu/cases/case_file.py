"""The TOML case file, read and written."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from quantemu.cases.attributes import checked_options, checked_soc, group_sizes
from quantemu.cases.case import Case, StrPath
from quantemu.cases.drafts import Draft
from quantemu.cases.entries import OUTPUT_KEYS, Entry, make_entry, with_home
from quantemu.cases.operators import Kind, Operator, find_operator
from quantemu.cases.tensors import ND, NZ, CaseTensor
from quantemu.cases.writing import encode_tensor, suffix_of
from quantemu.chips import OPTIONS
from quantemu.io.atomic import Content, write_files
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError, about, unknown
from quantemu.io.text import read_text

VERSION = 1
CASE_FILE = "case.toml"
_LARGEST = 1 << 20
_TABLES = ("options", "attributes", "inputs", "outputs")
_KEYS = ("version", "operator", "soc", *_TABLES)


def _check_keys(document: Mapping[str, Any], operator: Operator) -> None:
    """Name a key that is unknown, or that stands in the wrong table."""
    known: dict[str, Iterable[str]] = {
        "": _KEYS,
        "options": OPTIONS,
        "attributes": operator.attributes,
        "inputs": operator.inputs,
        "outputs": operator.outputs,
    }
    for table, keys in known.items():
        content = document.get(table, {}) if table else document
        if not isinstance(content, dict):
            raise InputError(f"{table} must be a table, as in [{table}], got {content!r:.60}")
        for key in content:
            if key in keys:
                continue
            for home, others in known.items():
                if key in others:
                    raise InputError(f"{key} belongs {f'under [{home}]' if home else 'at the top, before any table'}")
            raise unknown(table.removesuffix("s") or "key", key, keys)


def _check_version(document: Mapping[str, Any]) -> None:
    version = document.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise InputError(f"version must be {VERSION}, got {version!r:.60}")
    if version > VERSION:
        raise InputError(f"the file has version {version}, but this release reads up to {VERSION}; upgrade quantemu")


def _input(value: Any, folder: Path) -> Entry:
    entry = make_entry(value if isinstance(value, dict) else {"file" if isinstance(value, str) else "values": value})
    return replace(entry, file=entry.file and folder / with_home(entry.file))


def _output(value: Any, folder: Path) -> Entry:
    entry = make_entry(value if isinstance(value, dict) else {"dtype": value}, OUTPUT_KEYS)
    if entry.file is not None and (len(entry.file.parts) != 1 or entry.file.name in ("", "..")):
        raise InputError(f"file must be a name without a folder, which --out chooses, got {str(entry.file)!r}")
    return replace(entry, dump=entry.dump and folder / with_home(entry.dump))


def read_case_file(path: Path, encoding: str | None) -> Draft:
    try:
        document = tomlkit.parse(read_text(path, _LARGEST, encoding)).unwrap()
    except (TOMLKitError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}") from None
    _check_version(document)
    for key in ("version", "operator"):
        if key not in document:
            for other in document.keys() - set(_KEYS):
                raise unknown("key", other, _KEYS)
            raise InputError(f"the key {key} is missing; a case file begins with version = {VERSION} and the operator")
    operator = find_operator(str(document["operator"]))
    _check_keys(document, operator)
    tensors: dict[str, dict[str, Entry]] = {"inputs": {}, "outputs": {}}
    for table, read in (("inputs", _input), ("outputs", _output)):
        for name, value in document.get(table, {}).items():
            with about(name):
                tensors[table][name] = read(value, path.parent)
    return Draft(
        path,
        path.resolve().parent.name if path.name == CASE_FILE else path.stem,
        operator,
        tensors["inputs"],
        tensors["outputs"],
        document.get("attributes", {}),
        checked_soc(document["soc"]) if "soc" in document else None,
        checked_options(document.get("options", {})),
    )


def descriptor_table(tensor: CaseTensor) -> dict[str, Any]:
    """Return the keys that describe a tensor, without those that have their default."""
    table: dict[str, Any] = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
    if tensor.format is not ND or tensor.c0:
        table["format"] = "NZ" if tensor.format is NZ else tensor.format.name.removeprefix("ACL_FORMAT_")
    if tensor.is_transposed:
        table["transposed"] = True
    elif tensor.desc.strides != replace(tensor, strides=None).desc.strides:
        table["strides"] = list(tensor.desc.strides)
    if tensor.offset:
        table["offset"] = tensor.offset
    if tensor.storage_shape not in (None, tensor.shape):
        table["storage_shape"] = list(tensor.desc.storage_shape)
    return table


def attribute_table(case: Case) -> dict[str, Any]:
    """Return the attributes as a person would write them."""
    table = {}
    for name, value in case.attributes.items():
        kind = case.signature.attributes[name].kind
        if kind is Kind.DTYPE:
            value = dtype_name(value)
        elif kind is Kind.GROUP_SIZE and 0 < value < 2**48:
            value = group_sizes(value)
        if value is not None:
            table[name] = list(value) if isinstance(value, tuple) else value
    return table


def _inline(table: Mapping[str, Any]) -> Any:
    pairs = ", ".join(f"{key} = {tomlkit.item(value).as_string()}" for key, value in table.items())
    return tomlkit.value(f"{{ {pairs} }}")


def case_files(case: Case, form: str = "bin", comment: str = "") -> dict[str, Content]:
    """Return the contents of case.toml and of the inputs' files, by file name."""
    files, inputs = {}, {}
    for name, tensor in case.inputs.items():
        if tensor.data is None:
            raise InputError(f"{name} has no data to save")
        file = name + suffix_of(form)
        if tensor.data.size > tensor.nbytes:  # a slice of a longer buffer
            tensor = replace(tensor, data=tensor.data[: tensor.nbytes])
        files[file] = encode_tensor(tensor, name, suffix_of(form))
        inputs[name] = _inline({"file": file, **descriptor_table(tensor)})
    tables = {
        "options": dict(case.options),
        "attributes": attribute_table(case),
        "inputs": inputs,
        "outputs": {name: _inline(descriptor_table(tensor)) for name, tensor in case.outputs.items()},
    }
    document = {"version": VERSION, "operator": case.operator, "soc": case.soc}
    text = tomlkit.dumps(document | {name: table for name, table in tables.items() if table})
    return {**files, CASE_FILE: ("".join(f"# {line}\n" for line in comment.splitlines()) + text).encode()}


def save_case(case: Case, folder: StrPath, *, form: str = "bin", comment: str = "", force: bool = False) -> Path:
    """Write case.toml and a file for each input into a folder, and return the path of case.toml.

    A file that is there with other contents is replaced only with `force`.
    """
    files = case_files(case, form, comment)
    write_files({Path(folder) / name: content for name, content in files.items()}, replace=force)
    return Path(folder) / CASE_FILE

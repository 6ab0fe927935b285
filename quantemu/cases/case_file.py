"""The TOML case file, read and written."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import Field, model_validator
from tomlkit.exceptions import TOMLKitError

from quantemu.cases.attributes import checked_options, checked_soc, find_operator, member_names
from quantemu.cases.case import Case, by_parameter
from quantemu.cases.case_spec import CaseSpec
from quantemu.cases.specs import InputSpec, OutputSpec
from quantemu.cases.tensors import ND, NZ, CaseTensor
from quantemu.cases.writing import encode_tensor, suffix_of
from quantemu.chips import OPTIONS
from quantemu.io import StrPath
from quantemu.io.atomic import Content, write_files
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError
from quantemu.io.schema import Schema, validate
from quantemu.io.text import read_text
from quantemu.layouts import unpack_group_size
from quantemu.ops.operator import Kind

CASE_FILE = "case.toml"
_LARGEST = 1 << 20


class _CaseFile(Schema):
    VERSION = 1

    version: int
    operator: str
    soc: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    attributes: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, InputSpec] = Field(default_factory=dict)
    outputs: dict[str, OutputSpec] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Name a key that stands in the wrong table, and give each tensor of a list a key of its own."""
        if document.get("version") != cls.VERSION or "operator" not in document:
            return document
        operator = find_operator(str(document["operator"]))
        homes: dict[str, Iterable[str]] = {"": cls.model_fields, "options": OPTIONS}
        homes |= {table: getattr(operator, table) for table in ("attributes", "inputs", "outputs")}
        for table, own in homes.items():
            content = document.get(table) if table else document
            for key in content.keys() - own if isinstance(content, dict) else ():
                for home in (home for home, keys in homes.items() if key in keys):
                    raise InputError(f"{key} belongs {f'under [{home}]' if home else 'at the top, before any table'}")
        if not isinstance(document.get("inputs"), dict):
            return document
        inputs: dict[str, Any] = {}
        for name, value in document["inputs"].items():
            members = value if isinstance(value, list) and all(isinstance(v, str | dict) for v in value) else [value]
            inputs |= dict(zip(member_names(name, len(members)), members, strict=True))
        return {**document, "inputs": inputs}


def _parse(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        # A comment may be in any encoding. Anything else that isn't in the right one is an error.
        document = tomlkit.parse(read_text(path, _LARGEST, encoding, errors="replace")).unwrap()
    except (TOMLKitError, RecursionError) as error:
        read_text(path, _LARGEST, encoding)
        raise InputError(f"not valid TOML: {error}") from None
    if "\ufffd" in str(document):
        read_text(path, _LARGEST, encoding)
    return document


def read_case_file(path: Path, encoding: str | None) -> CaseSpec:
    file, folder = validate(_CaseFile, _parse(path, encoding)), path.parent
    return CaseSpec(
        path,
        path.resolve().parent.name if path.name == CASE_FILE else path.stem,
        find_operator(file.operator),
        {name: spec.but(file=spec.file and folder / spec.file) for name, spec in file.inputs.items()},
        {
            name: spec.model_copy(update={"dump": spec.dump and folder / spec.dump})
            for name, spec in file.outputs.items()
        },
        file.attributes,
        None if file.soc is None else checked_soc(file.soc),
        checked_options(file.options),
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
            value = unpack_group_size(value)
        if value is not None:
            table[name] = list(value) if isinstance(value, tuple) else value
    return table


def _inline(*tables: Mapping[str, Any]) -> Any:
    """Return an inline table, or a list of several."""
    rows = [
        "{ " + ", ".join(f"{k} = {tomlkit.item(v).as_string()}" for k, v in table.items()) + " }" for table in tables
    ]
    return tomlkit.value(rows[0] if len(rows) == 1 else "[\n" + "".join(f"    {row},\n" for row in rows) + "]")


def case_files(case: Case, form: str = "bin", comment: str = "") -> dict[str, Content]:
    """Return the contents of case.toml and of the inputs' files, by file name."""
    if case.declared:
        raise InputError(f"{case.operator} exists only as a torch function, so a case file cannot describe its call")
    files, inputs = {}, {}
    for parameter, members in by_parameter(case.signature, case.inputs).items():
        described = []
        for name, tensor in members.items():
            if tensor.data is None:
                raise InputError(f"{name} has no data to save")
            file = name.replace("[", ".").removesuffix("]") + suffix_of(form)
            tensor = replace(tensor, data=tensor.data[: tensor.nbytes])  # it may be a slice of a longer buffer
            files[file] = encode_tensor(tensor, name, suffix_of(form))
            described.append({"file": file, **descriptor_table(tensor)})
        inputs[parameter] = _inline(*described)
    tables = {
        "options": dict(case.options),
        "attributes": attribute_table(case),
        "inputs": inputs,
        "outputs": {name: _inline(descriptor_table(tensor)) for name, tensor in case.outputs.items()},
    }
    document = {"version": _CaseFile.VERSION, "operator": case.operator, "soc": case.soc}
    text = tomlkit.dumps(document | {name: table for name, table in tables.items() if table})
    return {**files, CASE_FILE: ("".join(f"# {line}\n" for line in comment.splitlines()) + text).encode()}


def save_case(case: Case, folder: StrPath, *, form: str = "bin", comment: str = "", force: bool = False) -> Path:
    """Write case.toml and a file for each input into a folder, and return the path of case.toml.

    A file that is there with other contents is replaced only with `force`.
    """
    files = case_files(case, form, comment)
    write_files({Path(folder) / name: content for name, content in files.items()}, replace=force)
    return Path(folder) / CASE_FILE

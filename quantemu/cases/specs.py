"""What a user says of one tensor, in a case file, a csv or after --tensor."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, StrictBool, StrictInt, StrictStr, field_validator, model_validator

from quantemu.formats import DType, Format
from quantemu.io import StrPath, with_home
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, unknown
from quantemu.io.schema import Schema, validate

_FORMATS = {label.name.removeprefix("ACL_FORMAT_"): label for label in Format} | {"NZ": Format.ACL_FORMAT_FRACTAL_NZ}


def _format(name: object) -> Format:
    try:
        return _FORMATS[str(getattr(name, "name", name)).strip().upper().removeprefix("ACL_FORMAT_")]
    except KeyError:
        raise unknown("format", name, ["ND", "NZ", *_FORMATS]) from None


def _path(value: object) -> Path:
    if not isinstance(value, Path) and not (isinstance(value, str) and value and value.isprintable()):
        raise InputError(f"must be a file name (write / between folders), got {value!r:.60}")
    return with_home(value)


Size = Annotated[StrictInt, Field(ge=0, lt=2**63)]
Sizes = Annotated[tuple[Size, ...], Field(max_length=16)]
FilePath = Annotated[Path, PlainValidator(_path)]


class ViewSpec(Schema):
    """The descriptor that the operator is given. None means unset."""

    dtype: Annotated[DType, PlainValidator(find_dtype)] | None = None
    shape: Sizes | None = None
    format: Annotated[Format, PlainValidator(_format)] | None = None
    transposed: StrictBool | None = None
    strides: tuple[Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)], ...] | None = None
    offset: Size | None = None
    storage_shape: Sizes | None = None

    @model_validator(mode="after")
    def _check_alternatives(self) -> "ViewSpec":
        for first, second in (("file", "values"), ("transposed", "strides")):
            if getattr(self, first, None) is not None and getattr(self, second, None) is not None:
                raise InputError(f"give {first} or {second}, not both")
        return self

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class InputSpec(ViewSpec):
    """An input: its descriptor, where its elements are, and how they lie there."""

    file: FilePath | None = None
    key: StrictStr | None = None
    values: Any = None
    layout: Literal["device", "logical"] | None = None  # or STORAGE
    swap_axes: StrictBool | None = None
    packed: StrictBool | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"file" if isinstance(value, str) else "values": value}

    def but(self, **changes: Any) -> "InputSpec":
        return self.model_copy(update=changes)

    def updated(self, other: "InputSpec") -> "InputSpec":
        """Put another file in this one's place. What was said of the old file holds for one of the same form."""
        same_form = self.file is not None and other.file is not None and self.file.suffix == other.file.suffix
        unset = [] if same_form else ["key", "values", "layout", "swap_axes", "packed"]
        if other.transposed is not None or other.strides is not None:
            unset += ["transposed", "strides"]
        return self.but(**dict.fromkeys(unset) | other.given())


STORAGE = "storage"  # the layout of a TTK file: the device's memory, in a shape that fits the tensor


class OutputSpec(ViewSpec):
    file: FilePath | None = None  # the name to write
    dump: FilePath | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"dtype": value}

    @field_validator("file")
    @classmethod
    def _check_name(cls, file: Path | None) -> Path | None:
        if file is not None and (len(file.parts) != 1 or file.name in ("", "..")):
            raise InputError(f"must be a name without a folder, which --out chooses, got {str(file)!r}")
        return file


def _typed(key: str, text: str) -> Any:
    if key in ("shape", "strides", "storage_shape") and re.fullmatch(r"-?\d{1,20}(x-?\d{1,20})*", text):
        return [int(size) for size in text.split("x")]
    if key == "offset" and re.fullmatch(r"\d{1,20}", text):
        return int(text)
    return text if key == "key" else {"true": True, "false": False}.get(text.lower(), text)


def parse_spec(source: StrPath) -> InputSpec:
    """Read a path, or a string `FILE[:KEY][,key=value...]` in which a shape is written as 16x256."""
    if not isinstance(source, str):
        return InputSpec().but(file=Path(source))
    text, table = source, dict[str, Any]()
    while not os.path.exists(text) and (setting := re.fullmatch(r"(.+),\s*(\w+)=([^,/]*)", text)):
        text, key, value = setting.groups()
        table[key] = _typed(key, value)
    file, colon, key = text.rpartition(":")
    if colon and not os.path.exists(text) and os.path.exists(with_home(file)):
        text, table["key"] = file, key
    return validate(InputSpec, {**table, "file": text})

"""Validating stored formats with pydantic, in messages that name the key, the rule and the value."""

import json
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from quantemu.io.errors import InputError, about, unknown
from quantemu.io.text import read_bytes


class Schema(BaseModel):
    """A table of a stored format. An unknown key is an error, unless a subclass sets `extra`.

    The top table sets VERSION to the newest that this release reads. A validator may raise any ValueError.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    VERSION: ClassVar[int | None] = None
    VERSION_KEY: ClassVar[str] = "version"

    @model_validator(mode="before")
    @classmethod
    def _check_version_and_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        # First, since whatever else is wrong with a newer file follows from its being newer.
        if cls.VERSION is not None and cls.VERSION_KEY in table:
            version = table[cls.VERSION_KEY]
            if type(version) is not int or version < 1:
                raise InputError(f"{cls.VERSION_KEY} must be {cls.VERSION}, got {version!r:.60}")
            if version > cls.VERSION:
                raise InputError(
                    f"it has {cls.VERSION_KEY} {version}, but this release reads up to {cls.VERSION}; upgrade quantemu"
                )
        if cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in table:
                if key not in known:
                    raise unknown("key", key, known)
        return table


_Model = TypeVar("_Model", bound=BaseModel)


def validate(model: type[_Model], table: object) -> _Model:
    """Return a table as `model`, or raise InputError for the first thing that is wrong with it."""
    try:
        return model.model_validate(table)
    except ValidationError as errors:
        error = errors.errors()[0]
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        raise InputError(f"the key {where} is missing")
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    else:
        rule = "must be a table" if error["type"] in ("model_type", "dict_type") else error["msg"]
        problem = f"{rule.replace('Input should', 'must')}, got {error['input']!r:.60}"
    raise InputError(f"{where}: {problem}" if where else problem)


def read_json(path: Path, model: type[_Model], limit: int) -> _Model:
    """Read a JSON file of at most `limit` bytes. Any failure is an InputError that begins with the path."""
    with about(path):
        raw = read_bytes(path, limit)
        try:
            table = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid JSON: {error}") from None
        return validate(model, table)

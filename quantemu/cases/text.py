"""Moved to quantemu.io.text and quantemu.io.schema."""

from pathlib import Path
from typing import Any

from pydantic import RootModel

from quantemu.io.errors import InputError
from quantemu.io.schema import read_json as read_model
from quantemu.io.text import read_text

__all__ = ["read_json", "read_text"]


def read_json(path: Path, limit: int) -> Any:
    try:
        return read_model(path, RootModel[Any], limit).root
    except InputError as error:
        raise InputError(str(error).removeprefix(f"{path}: ")) from None

"""The record that is saved beside each output, and says what computed it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict

from quantemu.io import StrPath
from quantemu.io.schema import Schema, read_json

_LARGEST = 1 << 20


class ResultRecord(Schema):
    model_config = ConfigDict(extra="allow")
    VERSION = 1

    kind: Literal["quantemu-result"]
    version: int
    quantemu: str
    case: str
    source: str | None = None  # release 0.1.0 recorded none
    operator: str
    soc: str
    options: dict[str, Any]
    attributes: dict[str, Any]
    inputs: dict[str, dict[str, Any]]
    seeded: list[str]
    files: dict[str, str]
    output: dict[str, Any]


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def read_record(path: StrPath) -> dict[str, Any]:
    """Return the record of a saved output, given the output's file or the record's."""
    file = Path(path) if Path(path).suffix == ".json" else record_path(Path(path))
    return read_json(file, ResultRecord, _LARGEST).model_dump(exclude_unset=True)

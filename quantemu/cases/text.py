"""Reading the text files that describe cases."""

import json
from pathlib import Path
from typing import Any

import charset_normalizer

from quantemu.cases.errors import CaseError

# What editors and spreadsheets save. Among all encodings, a few Chinese words pass for Korean or Japanese.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_32", "gb18030", "cp1252"]


def _read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        raw = file.read(limit + 1) if path.stat().st_size <= limit else None
    if raw is None or len(raw) > limit:
        raise CaseError(f"the file is larger than the limit of {limit >> 20} MiB for its kind")
    return raw


def read_text(path: Path, limit: int) -> str:
    """Return a file's text, whichever encoding and line ends it was saved with."""
    match = charset_normalizer.from_bytes(_read_bytes(path, limit), cp_isolation=_ENCODINGS).best()
    if match is None:
        raise CaseError("this is not a text file")
    return str(match).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int) -> Any:
    raw = _read_bytes(path, limit)
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CaseError(f"not valid JSON: {error}") from None

"""Reading the text files that describe cases."""

from pathlib import Path

import charset_normalizer

from quantemu.cases.errors import CaseError


def read_text(path: Path, limit: int) -> str:
    """Return a file's text, whichever encoding and line ends it was saved with."""
    with path.open("rb") as file:
        raw = file.read(limit + 1) if path.stat().st_size <= limit else None
    if raw is None or len(raw) > limit:
        raise CaseError(f"the file is larger than the limit of {limit >> 20} MiB for its kind")
    match = charset_normalizer.from_bytes(raw).best()
    if match is None:
        raise CaseError("this is not a text file")
    return str(match).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

"""Text files. Their encoding is never guessed, since a wrong guess gives other text and no error."""

import json
from pathlib import Path

from quantemu.io.errors import InputError

_HOW = "save it as UTF-8, or give its encoding, as in --encoding gbk or --encoding cp1252 (encoding= in Python)"


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the contents of a file or a pipe that has at most `limit` bytes."""
    with path.open("rb") as file:
        size = path.stat().st_size  # 0 for a pipe
        raw = b"" if size > limit else file.read(size or limit + 1)
    if max(size, len(raw)) > limit:
        raise InputError(f"the file is larger than the limit of {limit >> 20} MiB for its kind")
    return raw


def read_text(path: Path, limit: int, encoding: str | None = None, errors: str = "strict") -> str:
    """Return a file's text with \\n line ends. A byte-order mark overrules `encoding`, which is UTF-8 by default."""
    raw = read_bytes(path, limit)
    marked = json.detect_encoding(raw)  # it gives these three names only for a byte-order mark
    name = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    try:
        text = raw.decode(name, errors)
    except UnicodeDecodeError as error:
        offset = len(raw) - len(error.object) + error.start
        raise InputError(f"the byte 0x{raw[offset]:02x} at offset {offset} is not {error.encoding}; {_HOW}") from None
    except (LookupError, ValueError):
        raise InputError(f"encoding must be a name such as utf-8, gbk or cp1252, got {name!r}") from None
    if "\0" in text:
        raise InputError(f"it has NUL bytes, so it is not text, or is UTF-16 with no byte-order mark; {_HOW}")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

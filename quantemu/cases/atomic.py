"""Writing files so that a reader sees the old contents or the new, and never a part."""

import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantemu.cases.errors import CaseError


def refuse_to_touch(paths: Iterable[Path], keep: Iterable[Path]) -> None:
    """Raise if a path is one of `keep`, under any name, or is not a regular file."""
    places = {os.path.realpath(path) for path in keep}  # a dump that is yet to be made must not get the golden's bytes
    kept = list(filter(os.path.exists, places))
    for path in paths:
        if path.exists() and not path.is_file():
            raise CaseError(f"{path} is in the way, and is not a regular file")
        if os.path.realpath(path) in places or (path.exists() and any(map(path.samefile, kept))):
            raise CaseError(f"{path} is one of the case's own files and is never overwritten; write somewhere else")


def write_files(contents: Mapping[Path, bytes], *, replace: bool = False, keep: Iterable[Path] = ()) -> None:
    """Write every file, or none if one cannot be written.

    A file that exists with other contents is refused unless `replace` is set. One in `keep` is always refused.
    """
    refuse_to_touch(contents, keep)
    for path, content in contents.items():
        if not replace and os.path.lexists(path) and not _holds(path, content):
            raise CaseError(f"{path} already exists; write somewhere else, or replace it with --force")
    staged: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            staged[path] = path.with_name(f".quantemu-{secrets.token_hex(8)}.tmp")
            with staged[path].open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content

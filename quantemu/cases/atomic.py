"""Writing files so that a reader sees the old contents or the new, and never a part."""

import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantemu.cases.errors import CaseError


def write_files(contents: Mapping[Path, bytes], *, replace: bool = False, keep: Iterable[Path] = ()) -> None:
    """Write every file, or none if one cannot be written.

    A file that exists with other contents is refused unless `replace` is set. One in `keep` is always refused.
    """
    kept = [path for path in keep if path.exists()]
    for path, content in contents.items():
        if path.is_dir():
            raise CaseError(f"{path} is a folder")
        if path.exists() and any(path.samefile(other) for other in kept):
            raise CaseError(f"{path} is one of the case's own files and is never overwritten; write somewhere else")
        if os.path.lexists(path) and not replace and not holds(path, content):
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


def holds(path: Path, content: bytes) -> bool:
    """Whether `path` is a file with exactly this content."""
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content

"""Writing files so that a reader sees the old contents or the new, and never a part."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantemu.io.errors import InputError

Content = bytes | memoryview


def refuse_to_touch(paths: Iterable[Path], keep: Iterable[Path]) -> None:
    """Raise if a path is one of `keep`, under any name, or is not a regular file."""
    places = {os.path.realpath(path) for path in keep}  # a dump that is yet to be made must not get the golden's bytes
    kept = list(filter(os.path.exists, places))
    for path in paths:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is in the way, and is not a regular file")
        if os.path.realpath(path) in places or (path.exists() and any(map(path.samefile, kept))):
            raise InputError(f"{path} is one of the case's own files and is never overwritten; write somewhere else")


def write_files(contents: Mapping[Path, Content], *, replace: bool = False, keep: Iterable[Path] = ()) -> None:
    """Write every file, or none if one cannot be written. An OSError names the file that failed.

    A file that exists with other contents is refused unless `replace` is set. One in `keep` is always refused.
    """
    refuse_to_touch(contents, keep)
    for path, content in contents.items():
        if not replace and os.path.lexists(path) and not _holds(path, content):
            raise InputError(f"{path} already exists; write somewhere else, or replace it with --force")
    with ExitStack() as cleanup:
        staged: dict[Path, tuple[Path, int | None]] = {}
        for path, content in contents.items():
            with _naming(path):
                _make_folders(path.parent, cleanup)
                staged[path] = _stage(path, content, cleanup, keep_open=len(staged) < os.sysconf("SC_OPEN_MAX") // 2)
        for path, (temporary, nameless) in staged.items():
            with _naming(path):
                if nameless is not None:  # giving a descriptor, though unused, makes Python follow the link
                    os.link(f"/proc/self/fd/{nameless}", temporary, src_dir_fd=nameless)
                temporary.replace(path)


def _holds(path: Path, content: Content) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _make_folders(folder: Path, cleanup: ExitStack) -> None:
    def remove_if_empty() -> None:
        with suppress(OSError):
            folder.rmdir()

    if not folder.exists():
        _make_folders(folder.parent, cleanup)
        folder.mkdir(exist_ok=True)
        cleanup.callback(remove_if_empty)


def _stage(path: Path, content: Content, cleanup: ExitStack, keep_open: bool) -> tuple[Path, int | None]:
    """Write beside `path`. Return the temporary name, and the file's descriptor if it is yet to get that name.

    Linux can keep a file nameless while it is open, so that even a killed process leaves nothing behind.
    """
    temporary, nameless = path.with_name(f".quantemu-{secrets.token_hex(8)}.tmp"), None
    with suppress(AttributeError, OSError):
        if keep_open and os.path.isdir("/proc/self/fd"):
            nameless = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
            cleanup.callback(os.close, nameless)
    with temporary.open("xb") if nameless is None else open(nameless, "wb", closefd=False) as file:
        cleanup.callback(temporary.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return temporary, nameless

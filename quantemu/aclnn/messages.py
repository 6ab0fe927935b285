"""Each thread's most recent error message, and the turning of exceptions into statuses."""

import threading

from quantemu.errors import AclnnError, Status

__all__ = ["aclGetRecentErrMsg"]

_recent = threading.local()


def aclGetRecentErrMsg() -> str | None:
    """Return this thread's most recent error message and clear it. None means that there is none."""
    message: str | None = vars(_recent).pop("message", None)
    return message


def report(call: str, error: AclnnError | MemoryError) -> Status:
    """Record why `call` failed, and return its status."""
    if isinstance(error, MemoryError):
        error = AclnnError(f"out of memory. {error}".strip(), Status.ACLNN_ERR_INNER)
    _recent.message = f"{call}: {error}"
    return error.status

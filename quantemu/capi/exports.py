"""Declaring a C function, and the way of its arguments and errors. Pointers and handles arrive as integers."""

import ctypes
import sys
import threading
import traceback
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

from quantemu import aclnn
from quantemu.aclnn.messages import report
from quantemu.capi.memory import on_host
from quantemu.chips import SocNotChosenError
from quantemu.errors import AclnnError, Status

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ITEMS = 1 << 24  # a larger count is garbage, and reading that far would crash
_NO_TEXT = ctypes.create_string_buffer(b"")  # programs make a std::string of a name without looking for a null
_NO_CHIP = "no chip is chosen, and the chips give different bits. Set QUANTEMU_SOC to Ascend910B or Ascend950"


class RuntimeStatus(IntEnum):
    """aclError."""

    ACL_SUCCESS = 0
    ACL_ERROR_INVALID_PARAM = 100000
    ACL_ERROR_REPEAT_INITIALIZE = 100002
    ACL_ERROR_BAD_ALLOC = 200000
    ACL_ERROR_RT_MEMORY_ALLOCATION = 207001
    ACL_ERROR_INTERNAL_ERROR = 500000
    ACL_ERROR_FAILURE = 500001


class Export(NamedTuple):
    """A C function, and the Python function behind it. That one returns the C result, or None for 0."""

    header: str
    result: str
    name: str
    parameters: str
    function: Callable[..., Any]

    @property
    def declaration(self) -> str:
        return f"{self.result} {self.name}({self.parameters or 'void'})"


EXPORTS: dict[str, Export] = {}


def exported(header: str, result: str, parameters: str = "", *names: str) -> Callable[[Function], Function]:
    """Put a function in the C library, under `names` or else its own."""

    def register(function: Function) -> Function:
        for name in names or (function.__name__,):
            EXPORTS[name] = Export(header, result, name, parameters, function)
        return function

    return register


class _ReportedError(Exception):
    """A call of `aclnn` failed, and has recorded its message. The argument is its status."""


def succeed(status: Status) -> None:
    if status:
        raise _ReportedError(status)


@lru_cache(1024)
def say_once(kind: str, message: str) -> None:
    sys.stderr.write(f"quantemu: {kind}: {message}\n")


_recent = threading.local()


@exported("acl/acl_rt.h", "const char*")
def aclGetRecentErrMsg() -> int | None:
    _recent.shown = text = vars(_recent).pop("message", None)  # the caller's pointer holds until it asks again
    return None if text is None else ctypes.addressof(text)


def _failure(export: Export, error: Exception) -> tuple[int, str | None]:
    """Return the code and the message for an exception."""
    if isinstance(error, _ReportedError):
        return error.args[0], aclnn.aclGetRecentErrMsg()
    if isinstance(error, SocNotChosenError):
        error = AclnnError(_NO_CHIP, Status.ACLNN_ERR_RUNTIME_ERROR)
    elif not isinstance(error, AclnnError | MemoryError):
        traceback.print_exception(error)
        error = AclnnError(f"internal error: {error!r}", Status.ACLNN_ERR_INNER)
    if export.result != "aclError":
        return report(export.name, error), aclnn.aclGetRecentErrMsg()
    if isinstance(error, MemoryError):
        code, text = RuntimeStatus.ACL_ERROR_RT_MEMORY_ALLOCATION, f"out of memory. {error}"
    else:
        code, text = RuntimeStatus.ACL_ERROR_INVALID_PARAM, error.message
    return code, f"{export.name}: {text} ({code.name}, {code.value})"


def guarded(export: Export) -> Callable[..., Any]:
    """Return the function that C calls, which turns an exception into a code, or else a null, and a message."""
    function = export.function
    on_failure = ctypes.addressof(_NO_TEXT) if export.result == "const char*" else 0

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments) or 0
        except Exception as error:
            code, message = _failure(export, error)
        _recent.message = ctypes.create_string_buffer(str(message).encode(errors="backslashreplace"))
        say_once("error", message)  # most programs print only the code
        return code if export.result in ("aclError", "aclnnStatus") else on_failure

    return call


def out(ctype: Any, address: int, name: str) -> Any:
    """Return the variable behind an out-parameter."""
    if not address:
        raise AclnnError(f"{name} is required, got nullptr", Status.ACLNN_ERR_PARAM_NULLPTR)
    return ctype.from_address(on_host(address, name))


def items(ctype: Any, address: int, length: int, name: str) -> Any:
    """Return a C array, without a copy."""
    if length > _MOST_ITEMS:
        raise AclnnError(f"{name} must have at most {_MOST_ITEMS} items, got {length}")
    if length and not address:
        raise AclnnError(f"{name} must point to {length} items, got nullptr")
    return (ctype * length).from_address(on_host(address, name) if length else 0)


_serials = count(1 << 62, 16)


class Handles(dict[int, T], Generic[T]):
    """The live objects of one C type. No handle is given out twice, so a stale one is always noticed."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def add(self, value: T) -> int:
        self[handle := next(_serials)] = value
        return handle

    def find(self, handle: int, name: str) -> T:
        try:
            return self[handle]
        except KeyError:
            if not handle:
                raise AclnnError(f"{name} is required, got nullptr", Status.ACLNN_ERR_PARAM_NULLPTR) from None
            raise AclnnError(f"{name} must be a live {self.kind}, got one that was destroyed or never made") from None

    def destroy(self, handle: int, name: str) -> None:
        if handle and self.pop(handle, None) is None:
            self.find(handle, name)

"""Turning bad input into one line and an exit code."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

import typer

from quantemu import _kernels
from quantemu.chips import SocNotChosenError
from quantemu.errors import AclnnError, QuantemuWarning
from quantemu.io.errors import InputError, as_bad_input

P = ParamSpec("P")

MISMATCH = 1
BAD_INPUT = 2
INTERNAL_ERROR = 3  # so that CI never takes a crash for a mismatch
CLOSED_PIPE = 141  # as a shell reports SIGPIPE

# Any other ValueError is NumPy's or a kernel's, and so a fault of ours.
BAD_INPUT_ERRORS = (InputError, AclnnError, OSError, MemoryError, SocNotChosenError)


def printable(message: object) -> str:
    """Return one line in which control characters from a file are shown, not obeyed."""
    return "".join(c if c.isprintable() else " " if c == "\n" else repr(c)[1:-1] for c in str(message))


def say(kind: str, message: object) -> None:
    """Print one line to stderr."""
    typer.echo(f"{kind}: {printable(message)}", err=True)


def explain_error(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename2 or error.filename}: {error.strerror}"
    return str(error)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    seen: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say("warning", message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", QuantemuWarning)
        warnings.showwarning = show
        yield


def reporting(command: Callable[P, None]) -> Callable[P, None]:
    """Make a command print warnings and errors as single lines, and exit with the code for them."""

    @wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with as_bad_input():  # a bad QUANTEMU_ISA is one error, and not one for each case
                _kernels.get_isa()
            with _plain_warnings():
                command(*args, **kwargs)
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
            raise typer.Exit(CLOSED_PIPE) from None
        except BAD_INPUT_ERRORS as error:
            say("error", explain_error(error))
            raise typer.Exit(BAD_INPUT) from None
        except Exception:
            traceback.print_exc()
            raise typer.Exit(INTERNAL_ERROR) from None

    return guarded

"""The error for bad input, and the wording that its messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_LISTED = 12


class InputError(ValueError):
    """A file, an argument or a destination that cannot be used: the user's to mend, unlike any other ValueError."""


def listing(names: Iterable[str]) -> str:
    """Join names, cutting a long list short."""
    items = list(names)
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED} more" if len(items) > _LISTED else "")


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not one of `known`, with the nearest of them or else the choices."""
    spellings = {choice.lower(): choice for choice in known}
    close = get_close_matches(str(name).lower()[:200], spellings, n=1)
    hint = f"did you mean {spellings[close[0]]!r}?" if close else f"choose from {listing(spellings.values())}"
    return InputError(f"unknown {what} {name!r}; {hint if spellings else 'there are none'}")


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put the file or argument in front of any InputError, or failure to open a file, that the block raises."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {str(error).removeprefix(f'{subject}: ')}") from None
    except OSError as error:
        name = "" if error.filename is None or str(error.filename) == str(subject) else f"{error.filename}: "
        raise InputError(f"{subject}: {name}{error.strerror or error}") from error


@contextmanager
def as_bad_input() -> Iterator[None]:
    """Mark the ValueError of a setting that a lower layer checks, such as a chip's name, as the user's to mend."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None

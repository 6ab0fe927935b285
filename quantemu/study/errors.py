"""The error for a study that cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager

from quantemu.io.errors import InputError, about


class StudyError(InputError):
    """A model, text, scheme or setting that cannot be used."""


@contextmanager
def reading(subject: object) -> Iterator[None]:
    """Make bad input, or a file that won't open, a StudyError that begins with `subject`."""
    try:
        with about(subject):
            yield
    except InputError as error:
        raise StudyError(str(error)) from None

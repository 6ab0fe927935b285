"""Moved to quantemu.io.errors."""

from quantemu.io.errors import InputError as CaseError
from quantemu.io.errors import about, listing, unknown

__all__ = ["CaseError", "about", "listing", "unknown"]

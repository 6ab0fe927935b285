"""What the C library imports once it has started Python."""

import warnings
from collections.abc import Callable
from typing import Any

from quantemu import get_isa, get_soc
from quantemu.capi import descriptors, operators  # noqa: F401  # importing a module registers its functions
from quantemu.capi.exports import EXPORTS, guarded, say_once
from quantemu.errors import QuantemuWarning

__all__ = ["EXPORTS", "connect"]


def _find(name: str, declaration: str) -> Callable[..., Any]:
    if name not in EXPORTS or EXPORTS[name].declaration != declaration:
        raise LookupError(f"{name} has changed since this library was built")
    return guarded(EXPORTS[name])


def connect(new: int, malloc: int, is_embedded: bool) -> Callable[[str, str], Callable[..., Any]]:
    """Take the library's allocators, and return the function with which it finds the others."""
    get_soc(), get_isa()  # a bad QUANTEMU_SOC or QUANTEMU_ISA fails here, once
    descriptors.ALLOCATORS.update({"new[]": new, "malloc": malloc})
    if is_embedded:  # a Python program that loads the library keeps its own settings
        warnings.simplefilter("always", QuantemuWarning)
        warnings.showwarning = lambda message, *_, **__: say_once("warning", str(message))
    return _find

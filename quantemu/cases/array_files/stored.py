"""What an array file holds."""

from collections.abc import Collection
from typing import Any, NamedTuple

from numpy.typing import NDArray

from quantemu.cases.errors import CaseError, listing, unknown
from quantemu.formats import DType


class Stored(NamedTuple):
    codes: NDArray[Any]  # unsigned bit patterns in native byte order, one to an element
    dtype: DType | None  # None where the file gives only the width
    key: str = ""  # its name in the file


def choose_key(keys: Collection[str], key: str | None, argument: str) -> str:
    """Pick a tensor from a file of several: the one asked for, the only one, or the one named like the argument."""
    if key is not None:
        if key not in keys:
            raise unknown("tensor", key, keys)
        return key
    if len(keys) == 1:
        return next(iter(keys))
    if argument in keys:
        return argument
    if not keys:
        raise CaseError("the file holds no tensor")
    raise CaseError(f"it holds {len(keys)} tensors ({listing(keys)}); name one with `key`, or as FILE:KEY")

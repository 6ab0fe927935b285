"""What is asked of a new case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from quantemu.cases.case import Case
from quantemu.chips import SOCS, Chip
from quantemu.formats import DType
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError
from quantemu.layouts import Shape, ceil_div

MOST_ELEMENTS = 2**28  # of one tensor


def names_of(dtypes: Sequence[DType | None]) -> str:
    return ", ".join(dict.fromkeys("none" if dtype is None else dtype_name(dtype) for dtype in dtypes))


@dataclass(frozen=True)
class Request:
    """None is a choice that is left to the mode."""

    soc: str
    random: np.random.Generator
    m: int | None = None
    k: int | None = None
    n: int | None = None
    batch: Shape | None = None
    experts: int | None = None
    nz: bool | None = None
    transpose_x1: bool | None = None
    transpose_x2: bool | None = None
    per_tensor: bool | None = None
    bias: bool | None = None
    operator: str | None = None
    dtypes: Mapping[str, DType | None] = field(default_factory=dict)  # None is an absent tensor
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chip(self) -> Chip:
        return SOCS[self.soc][0]

    def size(self, name: str, default: int, multiple: int = 1) -> int:
        size: int | None = getattr(self, name)
        if size is None:
            return ceil_div(default, multiple) * multiple
        if size < 1 or size % multiple:
            raise InputError(f"{name} must be {f'a multiple of {multiple}' if size > 0 else 'positive'}, got {size}")
        return size

    def dtype(self, name: str, choices: Sequence[Any]) -> Any:
        """Return the dtype that is asked of a tensor, or else the first choice."""
        dtype = self.dtypes.get(name, choices[0])
        if dtype not in choices:
            raise InputError(f"the dtype of {name} must be one of {names_of(choices)}, got {names_of([dtype])}")
        return dtype


def check_size(*shapes: Shape) -> None:
    for shape in shapes:
        if min(shape) < 1 or prod(shape) > MOST_ELEMENTS:
            raise InputError(f"a new case's tensors have 1 to {MOST_ELEMENTS} elements, got the shape {list(shape)}")


class Mode(NamedTuple):
    name: str
    title: str
    chips: tuple[Chip, ...]
    choices: tuple[str, ...]  # the fields of a Request that it reads, beside dtypes and attributes
    build: Callable[[Request], Case]

"""Everything that decides how a model's layers are emulated."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch

from quantemu import chips
from quantemu.study.errors import StudyError

DTYPES = ("bfloat16", "float16")
Names = str | Iterable[str] | None
_Returned = TypeVar("_Returned")


@dataclass(frozen=True)
class Settings:
    scheme: str  # or a mixed recipe; empty for a checkpoint, which says itself what its layers are
    soc: str
    options: chips.Options
    dtype: str | None  # in which activations enter and leave a layer; None follows a 16-bit layer, else bfloat16
    include: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    head: bool = False
    rows_per_call: int | None = None  # so that a window's bits don't depend on those that run beside it

    @property
    def chip(self) -> chips.Chip:
        return chips.SOCS[self.soc][0]

    def on_chip(self, function: Callable[..., _Returned], *arguments: Any) -> _Returned:
        """Call a function with this chip and these options chosen, at a tenth of the cost of `quantemu.soc`."""
        return _context(self.soc, self.options).copy().run(function, *arguments)


@cache
def _context(soc: str, options: chips.Options) -> Context:
    def choose() -> Context:
        with chips.soc(soc, **options._asdict()):
            return copy_context()

    return Context().run(choose)


def as_names(names: Names) -> tuple[str, ...]:
    """Take one name or several, without repeats."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))


def chosen_dtype(dtype: str | torch.dtype | None) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    if name is not None and name not in DTYPES:
        raise StudyError(f"dtype must be {' or '.join(DTYPES)}, which the chip's quantizers take, got {name!r}")
    return name


def layer_dtype(model_dtype: object) -> str:
    """Return the dtype in which a model of `model_dtype` is deployed."""
    return "float16" if model_dtype is torch.float16 else "bfloat16"


def chosen_options(options: Mapping[str, str | int] | None) -> chips.Options:
    """Check the options. Those that are not given are the ones now in force."""
    try:
        with chips.soc(None, **(options or {})):
            return chips.get_options()
    except (TypeError, ValueError) as error:
        raise StudyError(str(error)) from None


def chosen_socs(socs: Names) -> tuple[str, ...]:
    """Return the proper names of the given chips, or else of the one now in force, if any."""
    try:
        return as_names(map(chips.soc_name, as_names(socs) or as_names(chips.get_soc())))
    except ValueError as error:
        raise StudyError(str(error)) from None


def socs_for(name: str, able: Sequence[chips.Chip], socs: Sequence[str]) -> list[str]:
    """Return those of `socs` whose chip is `able` to run `name`. With none given, its only chip will do."""
    if not able:
        raise StudyError(f"no one chip runs all of {name}")
    if not socs and len(able) > 1:
        raise StudyError(f"{name} gives different bits on {' and '.join(able)}; choose with soc (--soc)")
    usable = [soc for soc in socs or map(str, able) if chips.SOCS[soc][0] in able]
    if not usable:
        raise StudyError(f"{name} runs only on {' and '.join(able)}, but soc is {', '.join(socs)}")
    return usable


def one_soc(name: str, able: Sequence[chips.Chip], soc: str | None) -> str:
    only, *others = socs_for(name, able, chosen_socs(soc))
    if others:
        raise StudyError(f"soc must be one chip, got {soc!r}")
    return only

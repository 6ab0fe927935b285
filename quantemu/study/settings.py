"""Everything that decides how a model's layers are emulated."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from quantemu import chips
from quantemu.study.errors import StudyError
from quantemu.study.schemes import Limits, Scheme, as_names, find_scheme

DTYPES = ("bfloat16", "float16")
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Settings:
    scheme_name: str
    soc: str
    options: chips.Options
    dtype: str | None  # in which activations enter and leave a layer; None follows a 16-bit layer, else bfloat16
    include: tuple[str, ...]
    skip: tuple[str, ...]
    head: bool

    @property
    def scheme(self) -> Scheme:
        return find_scheme(self.scheme_name)

    @property
    def limits(self) -> Limits:
        return self.scheme.chips[chips.SOCS[self.soc][0]]

    def on_chip(self) -> AbstractContextManager[None]:
        return chips.soc(self.soc, **self.options._asdict())


def choose_settings(
    scheme: Scheme,
    soc: str,
    options: Mapping[str, str | int] | None,
    dtype: str | torch.dtype | None,
    include: Names,
    skip: Names,
    head: bool,
) -> Settings:
    """Check the choices. Options that are not given are those now in force."""
    dtype = None if dtype is None else str(dtype).removeprefix("torch.")
    if dtype is not None and dtype not in DTYPES:
        raise StudyError(f"dtype must be {' or '.join(DTYPES)}, which the chip's quantizers take, got {dtype!r}")
    try:
        with chips.soc(None, **(options or {})):
            in_force = chips.get_options()
    except (TypeError, ValueError) as error:
        raise StudyError(str(error)) from None
    return Settings(scheme.name, soc, in_force, dtype, as_names(include), as_names(skip), head)


def chosen_socs(socs: Names) -> tuple[str, ...]:
    """Return the proper names of the given chips, or else of the one now in force, if any."""
    try:
        return as_names(map(chips.soc_name, as_names(socs) or as_names(chips.get_soc())))
    except ValueError as error:
        raise StudyError(str(error)) from None


def runs_on(scheme: Scheme, soc: str) -> bool:
    return chips.SOCS[soc][0] in scheme.chips


def socs_for(scheme: Scheme, socs: tuple[str, ...]) -> list[str]:
    """Return those of `socs` that run a scheme. With none given, a scheme that has only one chip runs on that."""
    if not socs and len(scheme.chips) > 1:
        raise StudyError(f"{scheme.name} gives different bits on {' and '.join(scheme.chips)}; choose with soc (--soc)")
    usable = [soc for soc in socs or map(str, scheme.chips) if runs_on(scheme, soc)]
    if not usable:
        raise StudyError(f"{scheme.name} runs only on {' and '.join(scheme.chips)}, but soc is {', '.join(socs)}")
    return usable

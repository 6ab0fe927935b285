"""The chips, the emulation options, and the choice among them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from quantemu.errors import AclnnError, Status


class Chip(str, Enum):
    """A family of SoCs that check and compute alike."""

    ASCEND_910B = "Ascend910B"
    ASCEND_950 = "Ascend950"

    def __str__(self) -> str:
        return self.value


ASCEND_910B = Chip.ASCEND_910B
ASCEND_950 = Chip.ASCEND_950

# Each SoC's chip, and a pattern for the names that npu-smi, CANN and data sheets give it.
SOCS: dict[str, tuple[Chip, str]] = {
    "Ascend910B": (ASCEND_910B, r"(ascend ?)?910b([1-4](c|-1)?)?|(atlas ?)?a2"),
    "Ascend910_93": (ASCEND_910B, r"(ascend ?)?910(_93(\d\d)?|c)|(atlas ?)?a3"),
    "Ascend950": (ASCEND_950, r"(ascend ?)?(950(pr|dt)?(_95\w\w)?|910_95(\w\w)?)|(atlas ?)?a5"),
}

# Each option's values, the default first.
OPTIONS: dict[str, tuple[str | int, ...]] = {
    "accumulator": ("truncating", "fp32", "rounded"),
    "scale_order": ("auto", "sequential", "premultiplied"),
    "fixpipe_overflow": ("saturate", "inf"),
    "mx_output_group": (32, 64),
    "accumulator_bits": tuple(range(24, 15, -1)),
}


class Options(NamedTuple):
    """Choices where the chip's behaviour is not fully known. `OPTIONS` lists the values."""

    accumulator: str = "truncating"
    scale_order: str = "auto"
    fixpipe_overflow: str = "saturate"
    mx_output_group: int = 32
    accumulator_bits: int = 24


@dataclass(frozen=True, eq=False)
class Target:
    """What a call is emulated as. There is one object for each setting, so it hashes by identity."""

    soc: str
    chip: Chip
    options: Options

    def __reduce__(self) -> tuple[Any, ...]:
        return _target, (self.soc, self.options)


class SocNotChosenError(RuntimeError):
    """An operator that differs between chips was called before one was chosen."""


class _Choice(NamedTuple):
    soc: str | None
    options: Options


_process_choice = _Choice(None, Options())
_block_choice: ContextVar[_Choice | None] = ContextVar("quantemu_soc", default=None)


@cache
def _target(soc: str, options: Options) -> Target:
    return Target(soc, SOCS[soc][0], options)


def soc_name(name: str) -> str:
    """Return the key of `SOCS` that `name` stands for, in any letter case."""
    if isinstance(name, str):
        for known, (_, pattern) in SOCS.items():
            if re.fullmatch(pattern, name.strip(), re.IGNORECASE):
                return known
    raise ValueError(f"unknown SoC {name!r}; choose Ascend910B (A2), Ascend910_93 (A3) or Ascend950")


def _with_options(options: Options, changes: dict[str, Any]) -> Options:
    checked: dict[str, Any] = {}
    for option, value in changes.items():
        if option not in OPTIONS:
            raise TypeError(f"unknown option {option!r}; the options are {', '.join(OPTIONS)}")
        values = OPTIONS[option]
        if value not in values:
            raise ValueError(f"{option} must be one of {', '.join(map(repr, values))}, got {value!r}")
        checked[option] = values[values.index(value)]
    return options._replace(**checked)


def set_soc(name: str | None, **options: Any) -> None:
    """Choose the chip and options for the whole process. None goes back to QUANTEMU_SOC, or to no chip."""
    global _process_choice
    _process_choice = _Choice(None if name is None else soc_name(name), _with_options(Options(), options))


@contextmanager
def soc(name: str | None = None, **options: Any) -> Iterator[None]:
    """Choose the chip and options for a block, in this thread or task.

    With a name, options that aren't given take their defaults. Without one, the block keeps the current chip and
    options and changes only those given.
    """
    base = (_block_choice.get() or _process_choice) if name is None else _Choice(soc_name(name), Options())
    token = _block_choice.set(_Choice(base.soc, _with_options(base.options, options)))
    try:
        yield
    finally:
        _block_choice.reset(token)


def get_soc() -> str | None:
    """Return the name of the chosen SoC, or None."""
    chosen = (_block_choice.get() or _process_choice).soc
    if chosen is None and (name := os.environ.get("QUANTEMU_SOC")):
        try:
            return _environment_soc(name)
        except ValueError as error:
            raise ValueError(f"QUANTEMU_SOC: {error}") from None
    return chosen


_environment_soc = cache(soc_name)


def get_options() -> Options:
    """Return the options in force."""
    return (_block_choice.get() or _process_choice).options


def current_target(only: Chip | None = None) -> Target:
    """Return the chip and options for a call. `only` is the one chip that has the operator, if the other lacks it."""
    name, options = _block_choice.get() or _process_choice
    name = name or get_soc() or (only and only.value)
    if name is None:
        raise SocNotChosenError(
            "no chip is chosen, and the chips give different bits for this operator. Call "
            'quantemu.set_soc("Ascend910B") or quantemu.set_soc("Ascend950"), use `with quantemu.soc(...)`, '
            "or set QUANTEMU_SOC"
        )
    target = _target(name, options)
    if only is not None and target.chip is not only:
        raise AclnnError(
            f"this operator exists only on {only}, but the chosen SoC is {name}", Status.ACLNN_ERR_RUNTIME_ERROR
        )
    return target

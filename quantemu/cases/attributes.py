"""Checking what a case says beside its tensors: the chip, the options and the operator's attributes."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from quantemu import chips
from quantemu.cases.operators import Kind, Operator
from quantemu.formats import DType
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, about, unknown

_FIELD = 16  # bits of each of groupSize's three sizes


def is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and -(2**63) <= int(value) < 2**63


def is_ints(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_int, value))


def group_size(m: int, n: int, k: int) -> int:
    return m << 2 * _FIELD | n << _FIELD | k


def group_sizes(packed: int) -> list[int]:
    """Undo `group_size`. m keeps any bits above its own."""
    return [packed >> 2 * _FIELD, (packed >> _FIELD) % 2**_FIELD, packed % 2**_FIELD]


def checked_soc(name: str) -> str:
    try:
        return chips.soc_name(name)
    except ValueError as error:
        raise InputError(str(error)) from None


def chosen_soc(asked: str | None = None) -> str | None:
    """Return the SoC that is asked for, or else the process's."""
    try:
        return chips.soc_name(asked) if asked else chips.get_soc()
    except ValueError as error:
        raise InputError(str(error)) from None


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in options.items():
        if name not in chips.OPTIONS:
            raise unknown("option", name, chips.OPTIONS)
        choices = {str(choice): choice for choice in chips.OPTIONS[name]}
        if str(value) not in choices:
            raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        checked[name] = choices[str(value)]
    return checked


def _converted(kind: Kind, value: Any) -> Any:
    if kind is Kind.DTYPE:
        return find_dtype(value)
    if kind is Kind.BOOL and (isinstance(value, bool) or (is_int(value) and value in (0, 1))):
        return bool(value)
    if kind in (Kind.INT, Kind.GROUP_SIZE) and is_int(value):
        return int(value)
    if kind is Kind.GROUP_SIZE and is_ints(value) and len(value) == 3 and all(0 <= size < 2**_FIELD for size in value):
        return group_size(*map(int, value))
    if kind is Kind.FLOAT and (is_int(value) or (isinstance(value, Real) and not isinstance(value, Integral))):
        return float(value)
    if kind is Kind.TEXT and isinstance(value, str):
        return value
    if kind is Kind.INTS and is_ints(value):
        return tuple(map(int, value))
    raise InputError(f"must be {kind.value}, got {value!r:.60}")


def checked_attributes(operator: Operator, given: Mapping[str, Any], first_output: DType) -> dict[str, Any]:
    """Return every attribute of the operator in the type that phase 1 takes. None stands for the default."""
    for name in given:
        if name not in operator.attributes:
            raise unknown("attribute", name, operator.attributes)
    checked = {}
    for name, parameter in operator.attributes.items():
        if given.get(name) is None:
            checked[name] = first_output if parameter.kind is Kind.DTYPE else parameter.default
        else:
            with about(name):
                checked[name] = _converted(parameter.kind, given[name])
    return checked

"""Checking what a case says beside its tensors: the operator, the chip, the options and the attributes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from quantemu import chips
from quantemu.errors import AclnnError
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, about, as_bad_input, unknown
from quantemu.ops.operator import Kind, Operator, Parameter
from quantemu.ops.registry import OPERATORS
from quantemu.tensor import as_group_size


def find_operator(name: str) -> Operator:
    """Return an operator by its name, with or without `aclnn`, in any letter case."""
    wanted = name.strip().lower().removeprefix("aclnn").removesuffix("getworkspacesize")
    operator = OPERATORS.get(name) or next((o for o in OPERATORS.values() if o.name.lower() == f"aclnn{wanted}"), None)
    if operator is None:
        raise unknown("operator", name, OPERATORS)
    if not operator.outputs:
        raise InputError(f"{name} works in place and has no output; aclnnNpuFormatCast gives the same bytes")
    return operator


def member_names(name: str, count: int) -> list[str]:
    """Return the names of the tensors of a list, such as weight[0]. The only one has the list's own."""
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def parameter_of(operator: Operator, name: str) -> Parameter:
    """Return the parameter of an input, or of a member of an input list."""
    listed = re.sub(r"\[\d+\]$", "", name)
    parameter = operator.inputs.get(listed)
    if parameter is None or (listed != name and parameter.kind is not Kind.INPUT_LIST):
        raise unknown("input", name, operator.inputs)
    return parameter


def is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and -(2**63) <= int(value) < 2**63


def is_ints(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_int, value))


def checked_soc(name: str) -> str:
    with as_bad_input():
        return chips.soc_name(name)


def chosen_soc(asked: str | None = None) -> str | None:
    """Return the SoC that is asked for, or else the process's."""
    with as_bad_input():
        return chips.soc_name(asked) if asked else chips.get_soc()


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
    if kind is Kind.GROUP_SIZE and is_ints(value):
        with suppress(AclnnError):
            return as_group_size(value, "")
    if kind is Kind.FLOAT and (is_int(value) or (isinstance(value, Real) and not isinstance(value, Integral))):
        return float(value)
    if kind is Kind.TEXT and isinstance(value, str):
        return value
    if kind is Kind.INTS and is_ints(value):
        return tuple(map(int, value))
    raise InputError(f"must be {kind.value}, got {value!r:.60}")


def checked_attributes(operator: Operator, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that are given, in the types that phase 1 takes. None stands for the default."""
    checked = {}
    for name, value in given.items():
        if name not in operator.attributes:
            raise unknown("attribute", name, operator.attributes)
        if value is not None:
            with about(name):
                checked[name] = _converted(operator.attributes[name].kind, value)
    return checked

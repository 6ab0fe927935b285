"""Legal cases with seeded data, for every mode that is emulated."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantemu import _kernels, chips
from quantemu.cases.attributes import chosen_soc, is_int
from quantemu.cases.case import Case
from quantemu.cases.modes import grouped, matmul, quantizers
from quantemu.cases.modes.request import Mode, Request, names_of
from quantemu.formats import INT4, INT32
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, about, unknown

__all__ = ["MODES", "Mode", "new_case"]

MODES = {mode.name: mode for mode in (*matmul.MODES, *grouped.MODES, *quantizers.MODES)}


def _soc(mode: Mode, asked: str | None) -> str:
    soc = chosen_soc(asked)
    if soc is None and len(mode.chips) > 1:
        raise InputError("the chips give different bits: pass --soc Ascend910B or --soc Ascend950")
    if soc is not None and chips.SOCS[soc][0] not in mode.chips:
        raise InputError(f"it exists only on {mode.chips[0]}, not on {soc}")
    return soc or mode.chips[0].value


def new_case(
    mode: str,
    *,
    soc: str | None = None,
    seed: int = 0,
    dtypes: Mapping[str, Any] | None = None,
    attributes: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **choices: Any,
) -> Case:
    """Make a case of one of `MODES`, by quantizing Gaussian data as a model's layer would be.

    `dtypes` goes by parameter name, with None for an absent tensor. `choices` are those of `MODES[mode].choices`:
    m, k, n, experts; batch (a shape); nz, transpose_x1, transpose_x2, per_tensor, bias (bools); operator (a name).
    """
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    choices = {name: value for name, value in choices.items() if value is not None}
    with about(mode):
        for name in choices.keys() - set(MODES[mode].choices):
            raise InputError(f"it has no choice of {name}, only of {', '.join(MODES[mode].choices)}")
        if not is_int(seed) or seed < 0:
            raise InputError(f"seed must be an integer from 0, got {seed!r}")
        wanted = {name: None if dtype is None else find_dtype(dtype) for name, dtype in (dtypes or {}).items()}
        random, soc = np.random.default_rng(seed), _soc(MODES[mode], soc)
        with _kernels.ieee_mode():
            case = MODES[mode].build(Request(soc, random, dtypes=wanted, attributes=attributes or {}, **choices))
        tensors, known = {**case.inputs, **case.outputs}, [*case.signature.inputs, *case.signature.outputs]
        for name, dtype in wanted.items():
            if name not in known:
                raise unknown("tensor", name, known)
            got = tensors[name].dtype if name in tensors else None
            if got is not dtype and (name, dtype, got) != ("x2", INT4, INT32):
                raise InputError(f"the dtype of {name} must be {names_of([got])}, got {names_of([dtype])}")
        case = replace(case, name=mode, options=options or {})
    case.check()
    return case

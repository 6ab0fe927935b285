"""The operators' examples as legal calls for the fuzz to spoil, and values of the wrong kind."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from quantemu import AclnnError
from quantemu.cases import CaseError, CaseTensor, new_case
from quantemu.cases.case import by_parameter
from quantemu.ops.operator import Kind

JUNK = (None, "mx", "", b"x", 1.5, np.nan, np.inf, 10**400, True, [], [None], {}, np.zeros(()), np.array(["a"]))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def arguments_of(case):
    values = {name: list(members.values()) for name, members in by_parameter(case.signature, case.inputs).items()}
    values |= {name: [replace(t, data=np.zeros(t.nbytes, np.uint8))] for name, t in case.outputs.items()}
    singles = {
        name: values[name][0] for name in values if case.signature.by_name[name].kind in (Kind.INPUT, Kind.OUTPUT)
    }
    return {**case.attributes, **values, **singles}


def legal_calls(operator):
    """Return the chip and the arguments of each example that a version takes, in each layout."""
    if not operator.outputs:  # it works in place, which a case cannot
        return [("A2", dict.fromkeys(operator.inputs, CaseTensor.from_array(np.ones((16, 64), np.int8))))]
    calls = []
    for mode, layout in product(operator.family.modes, (None, "nz", "weight_list", "transpose_x2", "bias")):
        choices = {name: value for name, value in (("m", 5), (layout, True)) if name in mode.choices}
        for chip in mode.chips if layout in (None, *mode.choices) else ():
            with suppress(CaseError, AclnnError):
                case = new_case(mode.name, soc=chip.value, operator=operator.name, **choices)
                calls.append((case.soc, arguments_of(case)))
    assert calls, "an operator needs modes and an example"
    return calls

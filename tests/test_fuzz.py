"""Spoil legal calls at random. Both phases must answer with a status, and write nowhere but in their outputs."""

from collections import Counter

import numpy as np
import pytest
from support.fuzz_seeds import JUNK, legal_calls, pick
from support.quant_matmul import A2, A5

from quantemu import aclnn, soc
from quantemu.cases import CaseTensor
from quantemu.layouts import contiguous_strides, swapped
from quantemu.ops.registry import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")

MARGIN = 64
NUMBERS = (0, 1, -1, 2, 3, 29, 32, 36, 40, 64, 128, 256, 2**31, 2**32 + 2**16 + 32, 2**63 - 1, -(2**63))


def fields_of(tensor):
    """Return aclCreateTensor's arguments."""
    desc, data = tensor.desc, tensor.data
    return {
        "viewDims": list(desc.shape),
        "dataType": desc.dtype,
        "stride": list(desc.strides),
        "offset": 0,
        "format": desc.format,
        "storageDims": list(desc.storage_shape),
        "tensorData": data,
    }


def spoiled(rng, fields):
    shape, strides, data = list(fields["viewDims"]), list(fields["stride"]), fields["tensorData"]
    axis, kind = rng.integers(max(len(shape), 1)), rng.integers(11)
    if kind == 0 and shape:
        shape[axis] = pick(rng, 0, 1, 2, shape[axis] + 1, shape[axis] * 2, 2**40, -1)
        return {"viewDims": shape, "stride": list(contiguous_strides(shape))}
    if kind == 1 and shape:
        strides[axis] = pick(rng, 0, 1, 3, -strides[axis], 2 * strides[axis], 2**62)
        return {"stride": strides, "offset": pick(rng, 0, abs(strides[axis]) * (shape[axis] - 1) % 2**62)}
    if kind == 2 and len(shape) > 1:
        return {"stride": list(swapped(contiguous_strides(swapped(shape))))}
    if kind == 3 and len(shape) > 1:
        return {"viewDims": list(swapped(shape)), "stride": list(swapped(strides))}
    if kind == 4:
        return pick(
            rng, {"viewDims": [1, *shape], "stride": [2**62, *strides]}, {"viewDims": shape[1:], "stride": strides[1:]}
        )
    if kind == 5:
        return {"dataType": pick(rng, *aclnn.aclDataType)}
    if kind == 6:
        return {"format": pick(rng, *aclnn.aclFormat)}
    if kind == 7:
        return {"offset": pick(rng, 1, 2, 7, -1, 2**62)}
    if kind == 8:
        return {"storageDims": pick(rng, None, [], [0], [2**62] * 5, shape[::-1])}
    noise = rng.integers(256, size=pick(rng, 0, 1, 2, 4) * (0 if data is None else len(data)), dtype=np.uint8)
    return {"tensorData": pick(rng, None, noise, noise, noise[1:])}


class Trial:
    """One spoiled call, with each buffer inside margins and a copy of how it was."""

    def __init__(self, rng, operator, calls):
        self.rng, self.buffers = rng, []
        self.outputs = operator.outputs or operator.inputs
        self.chip, call = pick(rng, *calls)
        self.chip = pick(rng, A2, A5) if rng.random() < 0.1 else self.chip
        values = {name: call.get(name) for name in operator.by_name}
        chance = pick(rng, 0.5, 1, 2) / sum(value is not None for value in values.values())
        self.arguments = [self.argument(name, value, chance) for name, value in values.items()]

    def argument(self, name, value, chance):
        rng = self.rng
        if rng.random() < chance / 12:
            return pick(rng, *JUNK)
        if isinstance(value, list):
            return [self.argument(name, item, chance) for item in value]
        if not isinstance(value, CaseTensor):
            return pick(rng, *NUMBERS) if value is not None and rng.random() < chance / 2 else value
        fields = fields_of(value)
        if rng.random() < 0.5:  # room for the spoiled view, so that phase 2 gets to run
            fields["tensorData"] = np.tile(fields["tensorData"], 3)
        while rng.random() < min(chance, 0.5):
            fields |= spoiled(rng, fields)
        if fields["tensorData"] is not None:
            buffer = np.pad(fields["tensorData"], MARGIN, constant_values=0xA5)
            self.buffers.append((name, buffer, buffer.copy()))
            fields["tensorData"] = buffer[MARGIN:-MARGIN]
        return aclnn.aclCreateTensor(**fields)

    def run(self, operator):
        with soc(self.chip):
            size, executor, status = getattr(aclnn, f"{operator}GetWorkspaceSize")(*self.arguments)
        outcome = "refused"
        if status == 0:
            size = min(size, 1 << 24)
            status = getattr(aclnn, operator)(np.empty(size, np.uint8), size, executor, None)
            outcome = "stopped" if status else "ran"
        assert bool(aclnn.aclGetRecentErrMsg()) == bool(status)
        for name, buffer, before in self.buffers:
            if status == 0 and name in self.outputs:
                before[MARGIN:-MARGIN] = buffer[MARGIN:-MARGIN]
            assert np.array_equal(buffer, before), name
        return outcome


@pytest.mark.parametrize("trials", [100, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("operator", OPERATORS)
def test_random_descriptors(rng, operator, trials):
    aclnn.aclGetRecentErrMsg()
    calls = legal_calls(OPERATORS[operator])
    outcomes = Counter(Trial(rng, OPERATORS[operator], calls).run(operator) for _ in range(trials))
    assert min(outcomes["ran"], outcomes["refused"]) > trials / 20
    assert outcomes["stopped"] or trials < 500

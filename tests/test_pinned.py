"""The bits and statuses that were released. Kernel and reference could change together, but not these.

To pin new calls, run this file as a program with `tests` on PYTHONPATH, and check that the diff only adds lines.
"""

import copy
import hashlib
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import pinned_calls, public_calls
from support.quant_matmul import A2, A5, BF16, E4M3, E8M0, F16, F32, INT4, blank

from quantemu import QuantemuWarning, aclnn, soc

pytestmark = pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")

FOLDER = Path(__file__).with_name("pinned")
LETTERS = {0: ".", 161001: "n", 161002: "i", 361001: "r", 561002: "t", 561003: "k", 561103: "p"}
DTYPES = (np.int8, np.int32, np.int64, np.uint64, F16, BF16, F32, INT4, E4M3, E8M0)


def phase_one(operator, chip, call, **options):
    with soc(chip, **options):
        return getattr(aclnn, f"{operator}GetWorkspaceSize")(*call.values())


def digests():
    """Return a digest of all the arrays of each call that runs."""
    found = {f"NumPy API, {name}": digest for name, digest in public_calls.digests().items()}
    for operator, chip, name, template, option_sets in pinned_calls.calls():
        for options in option_sets:
            call = {
                key: copy.deepcopy(value) if isinstance(value, np.ndarray) else value for key, value in template.items()
            }
            size, executor, status = phase_one(operator, chip, call, **options)
            if status == 0:
                assert getattr(aclnn, operator)(np.empty(size, np.uint8), size, executor, None) == 0
                arrays = [*call.values(), *(call["out"] if isinstance(call.get("out"), list) else ())]
                data = b"".join(value.tobytes() for value in arrays if isinstance(value, np.ndarray))
                words = [operator, chip, name, *(f"{option}={value}" for option, value in options.items())]
                found[", ".join(words)] = hashlib.sha256(data).hexdigest()[:16]
    return found


def spoiled(value):
    """Return what is tried in an argument's place."""
    if isinstance(value, list):
        return [None, [], value * 2]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [type(value)(number) for number in (-1, 1, 2, 3, 64)]
    if isinstance(value, str):
        return [None, "", "other"]
    if not isinstance(value, np.ndarray):
        return [None, blank(F32, 1), blank(F32, 256)]
    *head, last = shape = value.shape
    shapes = [(*head, last + 1), (*head, 0), (*head, 65536), (1, *shape), shape[1:], shape[::-1]]
    return [None, *(blank(dtype, *shape) for dtype in DTYPES), *(blank(value.dtype, *other) for other in shapes)]


def statuses():
    """Return phase 1's statuses as letters: of each call, then of each of its arguments spoiled in turn."""
    found = {}
    for operator, chip, name, call, _ in pinned_calls.calls():
        if name.endswith("m=70"):
            continue
        letters = [LETTERS[phase_one(operator, either, call)[2]] for either in (chip, A5 if chip == A2 else A2)]
        row = "".join(letters)
        for key, value in call.items() if letters[0] == "." else ():
            tried = (phase_one(operator, chip, call | {key: bad})[2] for bad in spoiled(value))
            row += f" {key}:{''.join(LETTERS[status] for status in tried)}"
        found[f"{operator}, {chip}, {name}"] = row
    return found


@pytest.mark.parametrize("compute", [digests, statuses])
def test_pinned_values_are_unchanged(compute):
    assert compute() == json.loads((FOLDER / f"{compute.__name__}.json").read_text())


if __name__ == "__main__":
    warnings.simplefilter("ignore", QuantemuWarning)
    for compute in (digests, statuses):
        (FOLDER / f"{compute.__name__}.json").write_text(json.dumps(compute(), indent=0, sort_keys=True) + "\n")

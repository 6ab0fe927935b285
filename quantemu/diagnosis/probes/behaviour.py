"""The emulator playing a chip whose unmeasured rules are other than we believe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.diagnosis.causes.model import float_sums
from quantemu.diagnosis.nudges import nudged_gelu
from quantemu.diagnosis.probes.matrix_unit import play_cube
from quantemu.formats import E4M3, FP16
from quantemu.jobs import (
    MX_BLOCK,
    CastFloat,
    CubeSum,
    IntegerSum,
    MatmulJob,
    MxQuantize,
    Quantize,
    Requantize,
)
from quantemu.reference.casts import narrow, requantize, round_to
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.operands import read_values
from quantemu.reference.run import encode
from quantemu.reference.steps import apply_steps
from quantemu.reference.sums import dot, sum_products
from quantemu.reference.trace import Window

# Answers to the probes' questions, by their keys. A question that is left out has the emulator's own answer.
Behaviour = Mapping[str, str]

GELU_ERRORS = {  # in ULP, of exp and of the divide
    "both correctly rounded": (0, 0),
    "exp 1 ULP high": (1, 0),
    "exp 1 ULP low": (-1, 0),
    "divide 1 ULP high": (0, 1),
    "divide 1 ULP low": (0, -1),
}
_E4M3_NAN = 0x7F
_E4M3_OVERFLOW = {"NaN above 448": 448, "NaN above 464": 464}


def play_job(
    job: MatmulJob, behaviour: Behaviour, rows: int, columns: int
) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    """Return the codes of at least the first rows and columns of a job's one problem, and any MX scale bytes."""
    window = Window(0, np.arange(rows), np.arange(columns))
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        if isinstance(job.store, MxQuantize):
            return _gelu(float_sums(job)[0, :rows], job.store, behaviour)
        if isinstance(job.sum, CubeSum):
            return encode(apply_steps(play_cube(job, window, behaviour), job.steps, window), job.store, window)
        return _integers(job, window, behaviour), None


def _integers(job: MatmulJob, window: Window, behaviour: Behaviour) -> NDArray[Any]:
    assert isinstance(job.sum, IntegerSum)
    sums = sum_products(job, window)
    if behaviour.get("int32.overflow") == "wraps" and job.sum.bias is not None:
        exact = dot(read_values(job.a, 0, window.rows, job.k), read_values(job.b, 0, window.columns, job.k))
        sums = (exact + window.take(job.sum.bias)).astype(np.int32)
    if not job.steps:
        return encode(sums, job.store, window)[0]
    scaled = apply_steps(sums.astype(np.float32), job.steps, window)
    if isinstance(job.store, Requantize):
        offsets, signed = window.take(job.store.offsets), window.take(job.store.signed)
        if behaviour.get("req8.order") == "offset first":
            # Whole offsets commute with the clamp, so only the rounding moves.
            scaled = np.rint(scaled + offsets) - offsets
        if behaviour.get("req8.clamp") == "no 9-bit clamp":
            scaled, offsets = np.rint(scaled) + offsets, np.zeros_like(offsets)
        return requantize(scaled, offsets, signed)
    assert isinstance(job.store, CastFloat)
    if job.store.dtype is not FP16:
        return narrow(scaled, job.store)
    if behaviour.get("deqf16.rounding") == "once":
        scaled = round_to(sums.astype(np.float64) * window.take(job.steps[0].values), np.float16)
    return narrow(scaled, job.store._replace(saturate=behaviour.get("deqf16.overflow") != "infinity"))


def _gelu(sums: NDArray[Any], store: MxQuantize, behaviour: Behaviour) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    assert store.dtype is E4M3
    values = nudged_gelu(sums, *GELU_ERRORS[behaviour.get("gelu.last_bit", "both correctly rounded")])
    seen: dict[str, NDArray[Any]] = {}

    def keep(name: str, values: NDArray[Any], index: int | None) -> None:
        seen[name] = values

    codes, scales = quantize_blocks(values, MX_BLOCK, store.rule, Quantize(store.dtype), keep)
    limit = _E4M3_OVERFLOW.get(behaviour.get("fp8_cast.overflow", ""), np.inf)
    codes[np.abs(seen["mx scaled"]) > limit] = _E4M3_NAN
    if behaviour.get("fp8_cast.nan") == "stays NaN":
        codes[np.isnan(seen["mx scaled"])] = _E4M3_NAN
    return codes, scales

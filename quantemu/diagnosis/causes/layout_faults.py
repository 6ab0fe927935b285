"""An operand's bytes read, or an output's written, in the wrong order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quantemu.diagnosis.causes.candidate import Candidate, modelled
from quantemu.diagnosis.causes.model import Model
from quantemu.diagnosis.outputs import Output
from quantemu.formats import ELEMENTS
from quantemu.jobs import BlockSum, CubeSum, MatmulJob, Operand
from quantemu.layouts import NZ_ROWS, ceil_div
from quantemu.reference.trace import Indices

Side = Literal["a", "b"]
_NARROWEST_NZ = 16  # narrower blocks are the eight codes of a 32-bit carrier


def _c0(operand: Operand) -> int:
    return operand.block if operand.block >= _NARROWEST_NZ else 0


def _reread(operand: Operand, lines: int, k: int, k_is_inner: bool, c0: int) -> Operand:
    """Read the same bytes as dense matrices of another layout. Bytes past the end of the buffer count as 0."""
    rows, columns = (lines, k) if k_is_inner else (k, lines)
    strip = ceil_div(rows, NZ_ROWS) * NZ_ROWS * c0
    size = ceil_div(columns, c0) * strip if c0 else rows * columns
    starts = operand.starts.min() + np.unique(operand.starts, return_inverse=True)[1] * size
    missing = ceil_div((int(starts.max()) + size) * operand.bits, 8) - operand.data.size
    data = np.pad(operand.data, (0, missing)) if missing > 0 else operand.data
    return Operand(data, operand.dtype, operand.bits, starts, k_is_inner, c0 or columns, 1, c0, strip)


def _swap_nibbles(operand: Operand) -> Operand:
    if operand.bits == 4:
        return operand._replace(data=np.asarray(operand.data << 4 | operand.data >> 4, np.uint8))
    pairs = np.pad(operand.data, (0, operand.data.size % 2)).reshape(-1, 2)
    return operand._replace(data=pairs[:, ::-1].reshape(-1))


def _misread_axes(scales: NDArray[Any], stored_swapped: bool) -> NDArray[Any]:
    """Read axes 1 and 2 of dense scales in the order that they were not stored in."""
    if stored_swapped:
        return scales.swapaxes(1, 2).reshape(scales.shape)
    return scales.reshape(scales.swapaxes(1, 2).shape).swapaxes(1, 2)


def _transposed_scales(job: MatmulJob, side: Side) -> CubeSum | BlockSum | None:
    """Scales that are grouped along k are stored in their matrix's orientation."""
    rule, operand = job.sum, getattr(job, side)
    scales = getattr(rule, f"{side}_scales", None)
    if scales is None or not isinstance(rule, CubeSum | BlockSum):
        return None
    rank = 4 if isinstance(rule, CubeSum) else 3
    scales = scales.reshape((1,) * (rank - scales.ndim) + scales.shape)
    k_first = isinstance(rule, BlockSum) and side == "b"
    changes: dict[str, Any] = {f"{side}_scales": _misread_axes(scales, operand.k_is_inner == k_first)}
    return rule._replace(**changes)


def layout_faults(model: Model, names: tuple[str, str]) -> Iterator[Candidate]:
    """`names` are what the operator calls its left and right matrices."""
    job = model.job
    sides: tuple[tuple[Side, str, Operand, int], ...] = (("a", names[0], job.a, job.m), ("b", names[1], job.b, job.n))
    swapped = {side: _swap_nibbles(operand) for side, _, operand, _ in sides if ELEMENTS[operand.dtype].bits == 4}
    for side, name, operand, lines in sides:
        if side in swapped:
            detail = f"{name} was read with the high nibble of each byte first"
            yield modelled("swapped nibbles", detail, model.changed(**{side: swapped[side]}))
        flipped = {side: _reread(operand, lines, job.k, not operand.k_is_inner, _c0(operand))}
        detail = "read with the two axes in the other order, as by a wrong transpose flag"
        yield modelled("transposed operand", f"{name} was {detail}", model.changed(**flipped))
        if rule := _transposed_scales(job, side):
            yield modelled(
                "transposed operand", f"{name} and its scales were {detail}", model.changed(sum=rule, **flipped)
            )
            yield modelled("transposed operand", f"{name}'s scales were {detail}", model.changed(sum=rule))
    if len(swapped) == 2:
        detail = f"{names[0]} and {names[1]} were read with the high nibble of each byte first"
        yield modelled("swapped nibbles", detail, model.changed(a=swapped["a"], b=swapped["b"]))
    if _c0(job.b):
        plain = _reread(job.b, job.n, job.k, job.b.k_is_inner, 0)
        yield modelled("NZ read as ND", f"the FRACTAL_NZ bytes of {names[1]} were read as ND", model.changed(b=plain))
        return
    for c0 in (64, 32) if "b" in swapped else (32,):
        blocked = _reread(job.b, job.n, job.k, job.b.k_is_inner, c0)
        detail = f"the ND bytes of {names[1]} were read as FRACTAL_NZ with blocks of {c0}"
        yield modelled("ND read as NZ", detail, model.changed(b=blocked))


def output_faults(golden: Sequence[Output]) -> Iterator[Candidate]:
    first, *others = golden

    def stored_as(name: str, detail: str, codes: NDArray[Any]) -> Candidate:
        output = replace(first, codes=codes.reshape(first.codes.shape))

        def predict(rows: Indices | None) -> list[Output]:
            return [output if rows is None else output[:, rows], *others]

        return Candidate((name,), f"{first.name} was written {detail}", predict)

    if ELEMENTS[first.dtype].bits == 4 and first.codes.size % 2 == 0:
        yield stored_as(
            "swapped nibbles", "with the high nibble of each byte first", first.codes.reshape(-1, 2)[:, ::-1]
        )
    if first.codes.ndim > 1:
        yield stored_as("transposed output", "column by column", first.codes.swapaxes(-1, -2))

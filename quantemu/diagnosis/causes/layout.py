"""An operand's bytes read, or an output's written, in the wrong order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.diagnosis.causes.search import Candidate, RowSample, candidate
from quantemu.diagnosis.outputs import CodedArray
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.formats import ELEMENTS, INT4, INT8
from quantemu.jobs import BlockSum, Bytes, ConvertJob, CubeSum, MatmulJob, Op, Operand, Role
from quantemu.layouts import CARRIED, NZ_ROWS, ceil_div, nz_block_width
from quantemu.ops.operator import TensorRole

_SWAPPED_NIBBLES = np.array([(byte << 4 | byte >> 4) % 256 for byte in range(256)], np.uint8)


def _c0(operand: Operand) -> int:
    return operand.block if operand.block > CARRIED else 0  # a carrier is a block too


def _with_buffers(operand: Operand, change: Callable[[Bytes], Bytes]) -> Operand:
    data = operand.data
    return operand._replace(data=tuple(map(change, data)) if isinstance(data, tuple) else change(data))


def _reread(operand: Operand, lines: int, k: int, k_is_inner: bool, c0: int) -> Operand:
    """Read each matrix's bytes as a dense matrix of another layout. Bytes past the end of a buffer count as 0."""
    rows, columns = (lines, k) if k_is_inner else (k, lines)
    strip = ceil_div(rows, NZ_ROWS) * NZ_ROWS * c0
    size = ceil_div(columns, c0) * strip if c0 else rows * columns
    end = ceil_div((int(operand.starts.max()) + size) * operand.bits, 8)
    padded = _with_buffers(operand, lambda data: np.pad(data, (0, end - data.size)) if data.size < end else data)
    return padded._replace(
        k_is_inner=k_is_inner, outer_stride=c0 or columns, inner_stride=1, block=c0, block_stride=strip
    )


def _swap_nibbles(operand: Operand) -> Operand:
    if operand.bits == 4:
        return _with_buffers(operand, lambda data: _SWAPPED_NIBBLES[data])
    return _with_buffers(operand, lambda data: np.pad(data, (0, data.size % 2)).reshape(-1, 2)[:, ::-1].reshape(-1))


def _transposed_scales(job: MatmulJob, side: str) -> CubeSum | BlockSum | None:
    """Read scales that are grouped along k with two axes swapped. They are stored in their matrix's orientation."""
    rule, scales = job.sum, getattr(job.sum, f"{side}_scales", None)
    if scales is None or not isinstance(rule, CubeSum | BlockSum):
        return None
    scales = scales.reshape((1,) * ((4 if isinstance(rule, CubeSum) else 3) - scales.ndim) + scales.shape)
    if getattr(job, side).k_is_inner == (isinstance(rule, BlockSum) and side == "b"):
        misread = scales.swapaxes(1, 2).reshape(scales.shape)
    else:
        misread = scales.reshape(scales.swapaxes(1, 2).shape).swapaxes(1, 2)
    changes: dict[str, Any] = {f"{side}_scales": misread}
    return rule._replace(**changes)


def _matrices(pipeline: Pipeline, job: MatmulJob) -> Iterator[Candidate]:
    def fault(name: str, detail: str, **fields: Any) -> Candidate:
        return candidate(name, detail, pipeline.changed(job, **fields))

    left, right = pipeline.input_name(TensorRole.ACTIVATIONS), pipeline.input_name(TensorRole.WEIGHT)
    sides = (("a", left, job.a, job.m), ("b", right, job.b, job.n))
    swapped = {side: _swap_nibbles(operand) for side, _, operand, _ in sides if ELEMENTS[operand.dtype].bits == 4}
    high_first = "read with the high nibble of each byte first"
    other_order = "read with the two axes in the other order, as by a wrong transpose flag"
    for side, name, operand, lines in sides:
        if side in swapped:
            yield fault("swapped nibbles", f"{name} was {high_first}", **{side: swapped[side]})
        flipped = {side: _reread(operand, lines, job.k, not operand.k_is_inner, _c0(operand))}
        yield fault("transposed operand", f"{name} was {other_order}", **flipped)
        if rule := _transposed_scales(job, side):
            yield fault("transposed operand", f"{name} and its scales were {other_order}", sum=rule, **flipped)
            yield fault("transposed operand", f"{name}'s scales were {other_order}", sum=rule)
    if len(swapped) == 2:
        yield fault("swapped nibbles", f"{left} and {right} were {high_first}", **swapped)
    if _c0(job.b):
        plain = _reread(job.b, job.n, job.k, job.b.k_is_inner, 0)
        yield fault("NZ read as ND", f"the FRACTAL_NZ bytes of {right} were read as ND", b=plain)
        return
    for c0 in map(nz_block_width, (INT4, INT8) if "b" in swapped else (INT8,)):
        blocked = _reread(job.b, job.n, job.k, job.b.k_is_inner, c0)
        yield fault("ND read as NZ", f"the ND bytes of {right} were read as FRACTAL_NZ with blocks of {c0}", b=blocked)


def _swapped_halves(pipeline: Pipeline, job: ConvertJob) -> Iterator[Candidate]:
    for at, gate in enumerate(job.steps):
        if gate.op is Op.GATE:
            # Each half takes along the steps that dequantize it.
            a, b = (
                tuple(takewhile(lambda s: s.role is not Role.ACTIVATION, steps)) for steps in (job.steps, gate.steps)
            )
            other = gate._replace(values=job.x, steps=a + gate.steps[len(b) :])
            steps = (*b, *job.steps[len(a) : at], other, *job.steps[at + 1 :])
            swapped = pipeline.changed(job, x=gate.values, steps=steps)
            yield candidate("swapped halves", "SwiGLU activated the half that should be linear", swapped)


def operand_faults(pipeline: Pipeline) -> Iterator[Candidate]:
    if pipeline.matmul:
        yield from _matrices(pipeline, pipeline.matmul)
    if isinstance(pipeline.jobs[-1], ConvertJob):
        yield from _swapped_halves(pipeline, pipeline.jobs[-1])


def output_faults(golden: Sequence[CodedArray], whole: RowSample) -> Iterator[Candidate]:
    first, *others = golden

    def written(name: str, detail: str, codes: NDArray[Any]) -> Candidate:
        def predict(sample: RowSample) -> dict[str, CodedArray]:
            return sample.view([replace(first, codes=codes.reshape(first.codes.shape)), *others])

        return Candidate((name,), f"{first.name} was written {detail}", predict)

    if ELEMENTS[first.dtype].bits == 4 and first.codes.size % 2 == 0:
        yield written("swapped nibbles", "with the high nibble of each byte first", first.codes.reshape(-1, 2)[:, ::-1])
    if first.codes.ndim > 1 and whole.sizes.get(first.name) == first.codes.size:
        yield written("transposed output", "column by column", first.codes.swapaxes(-1, -2))

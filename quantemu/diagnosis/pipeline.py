"""A case's kernel jobs, which can be changed and then run on some of their rows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.cases import Case, CaseTensor
from quantemu.cases.attributes import parameter_of
from quantemu.diagnosis.outputs import CodedArray, as_codes, pieces
from quantemu.errors import QuantemuWarning
from quantemu.formats import E8M0, ELEMENTS, FP32, INT8, INT32, DType
from quantemu.io.errors import InputError
from quantemu.jobs import (
    MX_BLOCK,
    BlockSum,
    CastFloat,
    ConvertJob,
    CubeSum,
    ExtremesJob,
    Floats,
    Job,
    MatmulJob,
    MxJob,
    MxQuantize,
    Operand,
    Requantize,
    RowQuantize,
    Step,
    StoreInt32,
)
from quantemu.layouts import ceil_div, unpack_nibbles
from quantemu.ops.operator import TensorRole
from quantemu.ops.plan import Plan
from quantemu.reference.operands import read_codes
from quantemu.reference.trace import Indices, Window, pick

RowJob = MatmulJob | ConvertJob  # each row of its output follows from the same row of its input
_Job = TypeVar("_Job", bound=RowJob)

_BLOCK_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Pipeline:
    """The last job writes the leading elements of the first output. An operator that only rearranges has no jobs."""

    case: Case
    plan: Plan
    arrays: list[NDArray[Any]]  # the jobs' outputs, which variants of a pipeline share
    jobs: tuple[RowJob | MxJob, ...]
    extremes: tuple[ExtremesJob, ...]  # which have run, since the other jobs hold scales that follow from them
    run_last: Callable[[Any], None] | None = None  # stands in for the kernel, where no job can express a fault

    @classmethod
    def of(cls, case: Case, first_output: NDArray[Any] | None = None, **what_if: Any) -> "Pipeline":
        """List a case's jobs. `what_if` is as in `Plan.jobs`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QuantemuWarning)  # the user's own call gives them
            plan = case.check()
            arrays = [
                result.allocate(zeros=True) if at or first_output is None else first_output
                for at, result in enumerate(plan.results.values())
            ]
            jobs = list(plan.jobs(arrays, **what_if))
        extremes = tuple(job for job in jobs if isinstance(job, ExtremesJob))
        return cls(case, plan, arrays, tuple(job for job in jobs if not isinstance(job, ExtremesJob)), extremes)

    def variant(self, case: Case | None = None, **what_if: Any) -> "Pipeline":
        """Return the pipeline of a call with the same outputs."""
        return Pipeline.of(case or self.case, self.arrays[0], **what_if)

    @property
    def matmul(self) -> MatmulJob | None:
        return next((job for job in reversed(self.jobs) if isinstance(job, MatmulJob)), None)

    @property
    def row_shape(self) -> tuple[int, int]:
        """How many matrices the last job writes, and how many rows of each. Without rows to choose from, (1, 1)."""
        if not self.jobs or isinstance(job := self.jobs[-1], MxJob):
            return 1, 1
        return len(job.out), job.out.shape[1] if job.row_ends is None else int(job.row_ends[-1])

    def input_name(self, role: TensorRole) -> str | None:
        parameters = (parameter_of(self.case.signature, name) for name in self.case.inputs)
        return next((parameter.name for parameter in parameters if parameter.role is role), None)

    def changed(self, job: Job, **fields: Any) -> "Pipeline":
        return replace(self, jobs=tuple(each._replace(**fields) if each is job else each for each in self.jobs))

    def run(self, rows: Indices | None = None) -> None:
        """Compute some rows of each matrix, or all."""
        for job in self.jobs:
            run = self.run_last if job is self.jobs[-1] and self.run_last else _kernels.run_job
            is_whole = rows is None and run is _kernels.run_job
            if is_whole or isinstance(job, MxJob) or job.out.shape[:2] != self.jobs[-1].out.shape[:2]:
                run(job)
                continue
            for _, block in self.row_blocks(rows):
                run(part := take_rows(job, block))
                job.out[:, block] = part.out
                if isinstance(job.store, MxQuantize | RowQuantize):
                    job.store.scales[:, block] = part.store.scales  # type: ignore[union-attr]

    def row_blocks(self, rows: Indices | None) -> Iterator[tuple[slice, Indices]]:
        """Cut some rows, or all, into blocks of a bounded size. Yield each one's place among them, and its rows."""
        rows = np.arange(self.row_shape[1]) if rows is None else rows
        out = self.jobs[-1].out
        for piece in pieces(len(rows), ceil_div(_BLOCK_ELEMENTS * out.shape[1], out.size)):
            yield piece, rows[piece]

    def outputs(self) -> list[CodedArray]:
        """Return what `run` has written."""
        names = {parameter.key: name for name, parameter in self.case.signature.outputs.items()}
        results = zip(self.plan.results.items(), self.arrays, strict=True)
        return self._coded({names[key]: as_codes(result.logical(array)) for (key, result), array in results})

    def read(self, tensors: Mapping[str, CaseTensor]) -> list[CodedArray]:
        """Return some of the case's output tensors in the form in which they are compared."""
        return self._coded({name: np.ascontiguousarray(tensor.codes()) for name, tensor in tensors.items()})

    def _coded(self, codes: Mapping[str, NDArray[Any]]) -> list[CodedArray]:
        """Unpack 4-bit values from their carriers, and join MX elements with their scales."""
        parameters, outputs = self.case.signature.outputs, []
        for name, tensor in self.case.outputs.items():
            result = self.plan.results.get(parameters[name].key)
            if name in codes and result and result.carries and ELEMENTS[tensor.dtype].bits == 32:
                outputs.append(CodedArray(name, result.carries, unpack_nibbles(codes[name].view(np.uint8))))
            elif name in codes:
                outputs.append(CodedArray(name, tensor.dtype, codes[name]))
        pair = [name for at, (name, tensor) in enumerate(self.case.outputs.items()) if not at or tensor.dtype is E8M0]
        if len(pair) == 1 or not outputs:
            return outputs
        if not codes.keys() >= set(pair):
            raise InputError(f"an MX output is compared with its scales; give a dump of {' and one of '.join(pair)}")
        elements, scales, *others = outputs
        job = self.jobs[-1] if self.jobs else None
        if not elements.codes.size:
            return outputs
        length, inner = job.x.shape[1:] if isinstance(job, MxJob) else (elements.codes.shape[-1], 1)
        block = job.block if isinstance(job, MxJob) else MX_BLOCK
        pairs = scales.codes.reshape(elements.codes.size // (length * inner), -1, inner, 2)
        spread = pairs.swapaxes(2, 3).reshape(len(pairs), -1, inner).repeat(block, axis=1)[:, :length]
        spare = [CodedArray(f"{scales.name} spare slots", E8M0, pairs[:, -1, :, 1])] * (ceil_div(length, block) % 2)
        return [replace(elements, scales=np.ascontiguousarray(spread).reshape(elements.codes.shape)), *spare, *others]


class Points(Window):
    """Scattered outputs of a job: `problem`, `rows` and `columns` each have an entry for every one of them."""

    @classmethod
    def of(cls, job: RowJob, matrices: Any, rows: Any, columns: Any) -> "Points":
        return cls(matrices if job.row_ends is None else np.searchsorted(job.row_ends, rows, "right"), rows, columns)

    def take(self, values: NDArray[Any], tile: tuple[int, int] = (1, 1)) -> NDArray[Any]:
        return pick(values, self.problem, self.rows // tile[0], self.columns // tile[1])


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield from (*step.steps, step)


def stored_dtype(job: RowJob | MxJob) -> DType:
    if isinstance(job.store, StoreInt32):
        return INT32
    return INT8 if isinstance(job.store, Requantize) else job.store.dtype


def width(job: RowJob) -> int:
    return job.n if isinstance(job, MatmulJob) else int(job.x.shape[2])


def _rows_of(values: NDArray[Any], rows: Indices, ndim: int = 3) -> NDArray[Any]:
    """Take rows, axis 1, of an array that may only broadcast to its full shape."""
    values = np.reshape(values, (1,) * (ndim - np.ndim(values)) + np.shape(values))
    return values if values.shape[1] == 1 else values.take(rows, axis=1)


def _steps_of_rows(steps: Iterable[Step], rows: Indices) -> tuple[Step, ...]:
    return tuple(
        step._replace(
            values=_rows_of(step.values, rows // step.tile[0]),
            factor=None if step.factor is None else _rows_of(step.factor, rows),
            tile=(1, step.tile[1]),
            steps=_steps_of_rows(step.steps, rows),
        )
        for step in steps
    )


def take_rows(job: _Job, rows: Indices) -> _Job:
    """Return the job for some rows, in rising order, of every matrix. It has new outputs."""
    fields: dict[str, Any] = {"steps": _steps_of_rows(job.steps, rows), "out": job.out.take(rows, axis=1)}
    if job.row_ends is not None:
        fields["row_ends"] = np.searchsorted(rows, job.row_ends).astype(np.int64)
    if isinstance(job.store, MxQuantize | RowQuantize):
        scales: NDArray[Any] = job.store.scales.take(rows, axis=1)
        fields["store"] = job.store._replace(scales=scales)
    if isinstance(job, ConvertJob):
        fields["x"] = job.x.take(rows, axis=1)
    else:
        codes = np.stack([read_codes(job.a, problem, rows, job.k) for problem in range(len(job.out))])
        starts = np.arange(len(job.a.starts), dtype=np.int64) % len(codes) * codes[0].size
        fields |= {"a": Operand(codes.reshape(-1), job.a.dtype, 8, starts, True, job.k, 1), "m": len(rows)}
        if isinstance(job.sum, CubeSum | BlockSum) and job.sum.a_scales is not None:
            rank = 4 if isinstance(job.sum, CubeSum) else 3
            fields["sum"] = job.sum._replace(a_scales=_rows_of(job.sum.a_scales, rows, rank))
    return job._replace(**fields)  # type: ignore[return-value]


def evaluate(job: RowJob) -> CodedArray:
    """Run a job, and return its output as (matrices, rows, columns)."""
    _kernels.run_job(job)
    dtype, scales = stored_dtype(job), None
    bits = ELEMENTS[dtype].bits
    if isinstance(job.store, MxQuantize):
        scales = as_codes(job.store.scales).repeat(MX_BLOCK, axis=-1)[..., : width(job)]
    return CodedArray("", dtype, unpack_nibbles(job.out.view(np.uint8)) if bits == 4 else as_codes(job.out), scales)


def before_store(job: RowJob) -> Floats:
    """Return the float32 values that a job's store is given."""
    out = np.zeros((*job.out.shape[:2], width(job)), np.float32)
    _kernels.run_job(job._replace(store=CastFloat(FP32), out=out))
    return out


def epilogue_of(job: RowJob, sums: Floats | None = None) -> ConvertJob:
    """Return a job's steps and store as a job of their own, which reads a matmul's sums."""
    if isinstance(job, ConvertJob):
        return job
    sums = before_store(job._replace(steps=())) if sums is None else sums
    return ConvertJob(sums, job.steps, job.store, job.out, job.row_ends)  # type: ignore[arg-type]

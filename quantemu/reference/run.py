"""Carry out whole jobs, a window at a time."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import FP32, code_values
from quantemu.jobs import (
    MX_BLOCK,
    Bytes,
    CastFloat,
    ConvertJob,
    ExtremesJob,
    Floats,
    Job,
    MatmulJob,
    MxJob,
    MxQuantize,
    Quantize,
    Requantize,
    RowQuantize,
    Store,
    StoreInt32,
)
from quantemu.reference.accumulators import ACCUMULATORS, Accumulator
from quantemu.reference.activations import EXACT, ChipMath
from quantemu.reference.casts import Codes, cast_float, quantize, requantize, to_bytes
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.steps import apply_steps
from quantemu.reference.sums import sum_products
from quantemu.reference.trace import Observer, Window, ignore

_ROWS, _COLUMNS = 64, 128  # a block's products for a window of this size stay in cache


def _row_spans(job: MatmulJob | ConvertJob, m: int) -> list[tuple[int, int]]:
    return [(0, m)] * len(job.out) if job.row_ends is None else list(pairwise([0, *job.row_ends]))


def _matrix(job: MatmulJob | ConvertJob, window: Window) -> int:
    return window.problem if job.row_ends is None else 0


def windows(job: MatmulJob) -> Iterator[Window]:
    """Cover every output that a job writes. No MX group is split."""
    for problem, (begin, end) in enumerate(_row_spans(job, job.m)):
        for row in range(begin, end, _ROWS):
            for column in range(0, job.n, _COLUMNS):
                rows, columns = np.arange(row, min(row + _ROWS, end)), np.arange(column, min(column + _COLUMNS, job.n))
                yield Window(problem, rows, columns)


def evaluate(
    job: MatmulJob, window: Window, observe: Observer = ignore, accumulators: Mapping[str, Accumulator] = ACCUMULATORS
) -> NDArray[Any]:
    """Return what a window's store is given: float32 after the last step, or int32 for `StoreInt32`."""
    sums = sum_products(job, window, observe, accumulators)
    if isinstance(job.store, StoreInt32):
        return sums
    if sums.dtype != np.float32:
        sums = sums.astype(np.float32)
        observe("sum as float32", sums, None)
    return apply_steps(np.asarray(sums, np.float32), job.steps, window, observe)


def encode(
    values: NDArray[Any], store: Store, window: Window, observe: Observer = ignore
) -> tuple[Codes, Bytes | None]:
    """Return a code for each of a window's values and, for `MxQuantize`, a scale byte for every 32.

    For `MxQuantize` the window's columns must be whole groups.
    """
    match store:
        case MxQuantize():
            codes, scales = quantize_blocks(values, store.group, store.rule, Quantize(store.dtype), observe)
            return codes, np.repeat(scales, store.group // MX_BLOCK, axis=-1)
        case CastFloat():
            codes = cast_float(values, store)
        case Quantize():
            codes = quantize(values, store)
        case Requantize():
            codes = requantize(values, window.take(store.offsets), window.take(store.signed))
        case StoreInt32():
            codes = values.view(np.uint32)
    observe("code", codes, None)
    return codes, None


def write(job: MatmulJob | ConvertJob, window: Window, codes: Codes, scales: Bytes | None = None) -> None:
    """Put the codes and scales of consecutive columns into the job's outputs."""
    data = to_bytes(codes, getattr(job.store, "dtype", None))
    first = int(window.columns[0])
    begin = first * data.shape[1] // len(window.columns)
    matrix = _matrix(job, window)
    job.out[matrix].view(np.uint8)[window.rows, begin : begin + data.shape[1]] = data
    if isinstance(job.store, MxQuantize):
        assert scales is not None
        pairs = np.pad(scales, ((0, 0), (0, scales.shape[1] % 2)))
        slot = first // MX_BLOCK
        job.store.scales[matrix].view(np.uint8)[window.rows, slot : slot + pairs.shape[1]] = pairs


def matmul(job: MatmulJob, workspace: object = None) -> None:
    """Carry out a `MatmulJob`. The workspace is not needed."""
    for window in windows(job):
        write(job, window, *encode(evaluate(job, window), job.store, window))


@np.errstate(all="ignore")
def stepped(
    job: ConvertJob | ExtremesJob, window: Window, observe: Observer = ignore, math: ChipMath = EXACT
) -> Floats:
    """Return a window of x after the job's steps."""
    x = window.take(job.x)
    if isinstance(job, ConvertJob) and job.dtype is not None:
        x = code_values(job.dtype).take(x.view(np.uint8), mode="wrap")
    return apply_steps(x.astype(np.float32), job.steps, window, observe, math)


@np.errstate(all="ignore")
def scale_rows(
    values: Floats,
    store: RowQuantize,
    window: Window,
    observe: Observer = ignore,
    math: ChipMath = EXACT,
) -> tuple[Floats, Floats]:
    """Return whole rows as they go to the cast, and their scales as a column."""
    amax, column = np.abs(values).max(axis=1, keepdims=True), window._replace(columns=window.columns[:1])
    scales = apply_steps(amax, store.scale, column, math=math)
    observe("the row's largest magnitude", amax, None)
    observe("the row's scale", scales, None)
    if store.multiplier is None:
        scaled = values / scales if store.exact_divide else math.divide(values, scales)
    else:
        multipliers = apply_steps(amax, store.multiplier, column, math=math)
        observe("the row's multiplier", multipliers, None)
        scaled = values * multipliers
    observe("scaled", scaled, None)
    return apply_steps(scaled, store.steps, window, observe, math), scales


def convert_rows(job: ConvertJob, window: Window) -> None:
    """Write some whole rows of a `ConvertJob`."""
    store, values = job.store, stepped(job, window)
    if isinstance(store, RowQuantize):
        values, scales = scale_rows(values, store, window)
        store.scales[_matrix(job, window)].view(np.uint32)[window.rows] = cast_float(scales[:, 0], CastFloat(FP32))
    write(job, window, *encode(values, store.cast if isinstance(store, RowQuantize) else store, window))


def whole_rows(job: ConvertJob) -> Iterator[Window]:
    """Cover every output that a job writes, a problem at a time."""
    _, m, n = job.x.shape
    for problem, (begin, end) in enumerate(_row_spans(job, m)):
        if begin < end and n:
            yield Window(problem, np.arange(begin, end), np.arange(n))


def convert(job: ConvertJob) -> None:
    """Carry out a `ConvertJob`."""
    for window in whole_rows(job):
        convert_rows(job, window)


def _rank(bits: NDArray[np.int32]) -> NDArray[np.int32]:
    """Map float32 bits to integers in the floats' order, with -0 below +0. It is its own inverse."""
    return np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def extremes(job: ExtremesJob) -> None:
    """Carry out an `ExtremesJob`."""
    problems, m, n = job.x.shape
    values = np.stack([stepped(job, Window(problem, np.arange(m), np.arange(n))) for problem in range(problems)])

    def over_tiles(reduction: np.ufunc, array: NDArray[Any]) -> NDArray[Any]:
        by_rows = reduction.reduceat(array, np.arange(0, m, job.tile[0]), axis=1)
        return reduction.reduceat(by_rows, np.arange(0, n, job.tile[1]), axis=2)

    has_nan = over_tiles(np.logical_or, np.isnan(values))
    ranks = _rank(values.view(np.int32))
    for out, reduction in zip(job.out, (np.maximum, np.minimum), strict=True):
        out[...] = np.where(has_nan, np.float32(np.nan), _rank(over_tiles(reduction, ranks)).view(np.float32))


@np.errstate(all="ignore")
def mx_quantize(job: MxJob) -> None:
    """Carry out an `MxJob`."""
    codes, scales = quantize_blocks(job.x.astype(np.float32).swapaxes(1, 2), job.block, job.rule, job.store)
    job.out.reshape(-1).view(np.uint8)[...] = to_bytes(codes.swapaxes(1, 2).ravel(), job.store.dtype)
    outer, inner, blocks = scales.shape
    pairs = np.pad(scales, ((0, 0), (0, 0), (0, blocks % 2))).reshape(outer, inner, -1, 2)
    job.scales.reshape(-1).view(np.uint8)[...] = pairs.swapaxes(1, 2).ravel()


def run_job(job: Job, workspace: object = None) -> None:
    """Carry out a job of any kind. The workspace is not needed."""
    runners: dict[type, Any] = {MatmulJob: matmul, ConvertJob: convert, ExtremesJob: extremes, MxJob: mx_quantize}
    runners[type(job)](job)

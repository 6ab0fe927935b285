"""A matmul job's output, and smaller jobs that compute part of it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import INT8, INT32, DType
from quantemu.jobs import MX_BLOCK, BlockSum, CubeSum, MatmulJob, Operand, Requantize, Step, StoreInt32
from quantemu.reference.operands import read_codes
from quantemu.reference.trace import Indices

SCALE_PAIR = 2 * MX_BLOCK


def problems(job: MatmulJob) -> int:
    """Count the matrices in the job's output."""
    return len(job.out)


def stored_dtype(job: MatmulJob) -> DType:
    """Return the dtype of the job's output."""
    if isinstance(job.store, StoreInt32):
        return INT32
    return INT8 if isinstance(job.store, Requantize) else job.store.dtype


def _rows_of(values: NDArray[Any], rows: Indices, ndim: int = 3) -> NDArray[Any]:
    """Take rows, axis 1, of an array that may only broadcast to its full shape."""
    values = np.reshape(values, (1,) * (ndim - np.ndim(values)) + np.shape(values))
    return values if values.shape[1] == 1 else values[:, rows]


def _step_rows(step: Step, rows: Indices) -> Step:
    factor = None if step.factor is None else _rows_of(step.factor, rows)
    return step._replace(values=_rows_of(step.values, rows // step.tile[0]), factor=factor, tile=(1, step.tile[1]))


def take_rows(job: MatmulJob, rows: Indices) -> MatmulJob:
    """Return the job for some rows, in rising order, of every problem. Its outputs are still the whole job's."""
    count = len(job.a.starts)
    distinct = count if job.row_ends is None else 1
    codes = np.stack([read_codes(job.a, problem, rows, job.k) for problem in range(distinct)])
    starts = np.arange(count, dtype=np.int64) % distinct * codes[0].size
    rule = job.sum
    if isinstance(rule, CubeSum) and rule.a_scales is not None:
        rule = rule._replace(a_scales=_rows_of(rule.a_scales, rows, 4))
    elif isinstance(rule, BlockSum):
        rule = rule._replace(a_scales=_rows_of(rule.a_scales, rows))
    return job._replace(
        a=Operand(codes.reshape(-1), job.a.dtype, 8, starts, True, job.k, 1),
        m=len(rows),
        sum=rule,
        steps=tuple(_step_rows(step, rows) for step in job.steps),
        row_ends=None if job.row_ends is None else np.searchsorted(rows, job.row_ends).astype(np.int64),
    )


def _from_depth(operand: Operand, begin: int) -> Operand:
    if not operand.k_is_inner:
        skipped = begin * operand.outer_stride
    elif operand.block:
        skipped = begin // operand.block * operand.block_stride
    else:
        skipped = begin * operand.inner_stride
    return operand._replace(starts=operand.starts + skipped)


def take_depth(job: MatmulJob, begin: int, end: int) -> MatmulJob:
    """Return the job for part of k, from a multiple of 64. Only the first part keeps the start value."""
    rule = job.sum
    assert isinstance(rule, CubeSum)
    if rule.a_scales is not None and rule.b_scales is not None:
        pairs = slice(begin // SCALE_PAIR, -(-end // SCALE_PAIR))
        rule = rule._replace(a_scales=rule.a_scales[..., pairs, :], b_scales=rule.b_scales[..., pairs, :])
    if begin:
        rule = rule._replace(start=None)
    return job._replace(a=_from_depth(job.a, begin), b=_from_depth(job.b, begin), k=end - begin, sum=rule)

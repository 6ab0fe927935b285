"""Ascend950 may share a long k among its cores, while the emulator always sums it whole."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from quantemu import _kernels
from quantemu.chips import ASCEND_950, SOCS
from quantemu.diagnosis.causes.search import Candidate, RowSample, candidate
from quantemu.diagnosis.outputs import pieces, ulp_distance
from quantemu.diagnosis.pipeline import Pipeline, before_store, epilogue_of
from quantemu.jobs import MX_BLOCK, CastFloat, CubeSum, IntegerSum, MatmulJob, Op, Operand, Requantize
from quantemu.layouts import ceil_div

_SCALE_PAIR = 2 * MX_BLOCK
_PART_COUNTS = (2, 3, 4, 5, 6, 7, 8, 16)
_REORDERING_ERROR = 2.0**-14  # of the largest output; far above what a thousand float32 roundings add up to


def could_split(pipeline: Pipeline) -> bool:
    """Whether the call is a plain, single-batch MX or per-tensor matmul on Ascend950."""
    job = pipeline.matmul
    if job is None or len(pipeline.jobs) > 1 or SOCS[pipeline.case.soc][0] is not ASCEND_950 or job.k <= _SCALE_PAIR:
        return False
    if len(job.out) > 1 or job.row_ends is not None or not isinstance(job.store, CastFloat | Requantize):
        return False
    rule = job.sum
    if isinstance(rule, CubeSum) and (rule.a_scales is not None or rule.weight_scales is not None):
        return rule.weight_scales is None and not rule.b_exponent
    sizes = {step.values.size for step in job.steps if step.op is Op.MULTIPLY}
    return isinstance(rule, CubeSum | IntegerSum) and sizes == {1}


def _from_depth(operand: Operand, begin: int) -> Operand:
    if not operand.k_is_inner:
        skipped = begin * operand.outer_stride
    elif operand.block:
        skipped = begin // operand.block * operand.block_stride
    else:
        skipped = begin * operand.inner_stride
    return operand._replace(starts=operand.starts + skipped)


def _run_in_parts(depth: int, job: MatmulJob) -> None:
    """Sum k in parts, of which only the first has the start value, and add those in float32."""
    assert isinstance(job.sum, CubeSum)
    total = None
    for begin in range(0, job.k, depth):
        rule, k = job.sum._replace(start=None) if begin else job.sum, min(depth, job.k - begin)
        if rule.a_scales is not None and rule.b_scales is not None:
            pairs = slice(begin // _SCALE_PAIR, ceil_div(begin + k, _SCALE_PAIR))
            rule = rule._replace(a_scales=rule.a_scales[..., pairs, :], b_scales=rule.b_scales[..., pairs, :])
        part = job._replace(a=_from_depth(job.a, begin), b=_from_depth(job.b, begin), k=k, sum=rule, steps=())
        total = before_store(part) if total is None else total + before_store(part)
    _kernels.run_job(epilogue_of(job, total))


def splits(pipeline: Pipeline) -> Iterator[Candidate]:
    job = pipeline.matmul
    if job is None or not could_split(pipeline) or not isinstance(job.sum, CubeSum):  # integer parts add up exactly
        return
    depths = {ceil_div(job.k, count * unit) * unit for count in _PART_COUNTS for unit in (_SCALE_PAIR, 4 * _SCALE_PAIR)}
    for depth in sorted(depths, reverse=True):
        if depth < job.k:
            detail = f"k was summed in {ceil_div(job.k, depth)} parts of up to {depth}, which were added in float32"
            in_parts = replace(pipeline, run_last=partial(_run_in_parts, depth))
            yield candidate("split-K", detail, in_parts, possible_on_chip=True)._replace(pipeline=None)


def split_note(pipeline: Pipeline, whole: RowSample) -> str:
    (name,) = whole.sizes
    golden, dump, different = whole.golden[name].flat(), whole.dump[name].flat(), whole.different[name]
    magnitudes = (np.abs(golden[piece].values()) for piece in pieces(different.size))
    limit, large = _REORDERING_ERROR * max(each.max(initial=0, where=np.isfinite(each)) for each in magnitudes), 0
    for piece in pieces(different.size):
        wanted, got = golden[piece][different[piece]], dump[piece][different[piece]]
        small = (ulp_distance(wanted, got) <= 1) | (np.abs(wanted.values() - got.values()) <= limit)
        large += int(np.count_nonzero(~small))
    note = "Split-K could apply: Ascend950 may split k among cores for a single-batch MX or per-tensor call"
    if large:
        return f"{note}. But {large:,} differences are too large for a reordered sum."
    if pipeline.matmul and isinstance(pipeline.matmul.sum, IntegerSum):
        note += ", though integer sums change only if the parts are scaled before they are added"
    return f"{note}. The differences are small enough for it. A determinism level above 1 turns it off on a device."

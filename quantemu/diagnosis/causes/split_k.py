"""Ascend950 may share a long k among its cores, while the emulator always sums it whole."""

from collections.abc import Iterator

import numpy as np

from quantemu.chips import ASCEND_950, Chip
from quantemu.diagnosis.causes.candidate import Candidate, modelled
from quantemu.diagnosis.causes.model import Model
from quantemu.diagnosis.outputs import Output, differing, ulp_distance
from quantemu.diagnosis.slices import SCALE_PAIR, problems
from quantemu.jobs import CubeSum, IntegerSum, MatmulJob, Op
from quantemu.layouts import ceil_div

_PART_COUNTS = (2, 3, 4, 5, 6, 7, 8, 16)
_REORDERING_ERROR = 2.0**-14  # of the largest output; far above what a thousand float32 roundings add up to


def could_split(chip: Chip, job: MatmulJob) -> bool:
    """Whether the call is a single-batch MX or per-tensor one on Ascend950."""
    rule = job.sum
    if chip is not ASCEND_950 or problems(job) > 1 or job.row_ends is not None or job.k <= SCALE_PAIR:
        return False
    if isinstance(rule, CubeSum) and (rule.a_scales is not None or rule.weight_scales is not None):
        return rule.weight_scales is None and not rule.b_exponent
    sizes = {step.values.size for step in job.steps if step.op is Op.MULTIPLY}
    return isinstance(rule, CubeSum | IntegerSum) and sizes == {1}


def splits(model: Model) -> Iterator[Candidate]:
    k = model.job.k
    if not isinstance(model.job.sum, CubeSum):  # integer parts add up exactly
        return
    depths = {ceil_div(k, count * unit) * unit for count in _PART_COUNTS for unit in (SCALE_PAIR, 4 * SCALE_PAIR)}
    for depth in sorted(depths, reverse=True):
        if depth < k:
            detail = f"k was summed in {ceil_div(k, depth)} parts of up to {depth}, which were added in float32"
            yield modelled("split-K", detail, model._replace(part_depth=depth), possible_on_chip=True)


def split_note(job: MatmulJob, golden: Output, actual: Output) -> str:
    different = differing(golden, actual)
    wanted, got, values = golden[different], actual[different], golden.values()
    limit = _REORDERING_ERROR * np.abs(values[np.isfinite(values)]).max(initial=0)
    small = (ulp_distance(wanted, got) <= 1) | (np.abs(wanted.values() - got.values()) <= limit)
    note = "Split-K could apply: Ascend950 may split k among cores for a single-batch MX or per-tensor call"
    if not small.all():
        return f"{note}. But {np.count_nonzero(~small):,} differences are too large for a reordered sum."
    if isinstance(job.sum, IntegerSum):
        note += ", though integer sums change only if the parts are scaled before they are added"
    return f"{note}. The differences are small enough for it. A determinism level above 1 turns it off on a device."

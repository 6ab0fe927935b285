"""Recovering the 13 bits that were cut off a scale, where the case has only the scale word."""

from collections.abc import Iterator

import numpy as np

from quantemu.diagnosis.causes.candidate import Candidate
from quantemu.diagnosis.causes.model import Model, float_sums
from quantemu.diagnosis.outputs import Output, decode, differing
from quantemu.diagnosis.slices import problems
from quantemu.jobs import Floats, MatmulJob, Requantize
from quantemu.reference.run import encode
from quantemu.reference.trace import Indices, Window

_LOST_BITS = 13
# With fewer outputs to a scale, or fewer mismatches, a fit could pass off unrelated errors as lost bits.
_LEAST_OUTPUTS = 4
_LEAST_MISMATCHES = 8
_SAMPLE_ROWS = 32


def _raised(scales: Floats, low_bits: Indices) -> Floats:
    return (scales.view(np.int32) + low_bits.astype(np.int32)).view(np.float32)


def _with_low_bits(job: MatmulJob, low_bits: Indices) -> Model:
    (step,) = job.steps
    return Model(job._replace(steps=(step._replace(values=_raised(step.values.reshape(-1), low_bits)),)))


def _raise_to_fit(job: MatmulJob, dump: Output, low_bits: Indices) -> Indices:
    """Return the least low bits, up to a carry, at which no output falls short of the dump's.

    An output moves away from zero as its scale grows, so each mismatching element can bisect for itself.
    """
    wrong = differing(_with_low_bits(job, low_bits).run(), dump)
    columns, sums, wanted = np.nonzero(wrong)[-1], float_sums(job)[wrong], dump[wrong].values()
    owners = columns % len(low_bits)
    scales, window = job.steps[0].values.reshape(-1)[owners], Window(0, np.arange(1), columns)
    short = np.full(len(columns), -1)
    for step in 2 ** np.arange(_LOST_BITS, -1, -1):
        products = sums * _raised(scales, short + step)
        got = decode(encode(products[None], job.store, window)[0][0], dump.dtype)
        short = np.where((wanted - got) * products > 0, short + step, short)
    raised = low_bits.copy()
    np.maximum.at(raised, owners, np.minimum(short + 1, 2**_LOST_BITS))
    return raised


def lost_bits(model: Model, dump: Output, mismatches: int) -> Iterator[Candidate]:
    job = model.job
    if len(job.steps) != 1 or not job.steps[0].fixpipe or mismatches < _LEAST_MISMATCHES:
        return
    count = job.steps[0].values.size
    if problems(job) * job.m * job.n < _LEAST_OUTPUTS * count:
        return
    if isinstance(job.store, Requantize) and not job.store.signed.all():
        return

    def predict(rows: Indices | None) -> list[Output]:
        # A few rows bring the scales so near that little is left to fit in the rest.
        stages = [rows] if rows is not None or job.m <= _SAMPLE_ROWS else [np.arange(_SAMPLE_ROWS), None]
        low_bits = np.zeros(count, np.int64)
        for stage in stages:
            low_bits = _raise_to_fit(model.rows(stage).job, dump if stage is None else dump[:, stage], low_bits)
        return [_with_low_bits(job, low_bits).rows(rows).run()]

    detail = "the scale kept, or was rounded by, the 13 bits that its word drops (they were fitted to the dump)"
    yield Candidate(("untruncated scale",), detail, predict, fitted=True)

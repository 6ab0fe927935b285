"""A Fixpipe scale that kept the 13 fraction bits which its word drops, or was rounded by them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case
from quantemu.diagnosis.causes.search import Candidate, Outputs, RowSample, candidate
from quantemu.diagnosis.outputs import CodedArray, as_codes, decode, differing
from quantemu.diagnosis.pipeline import Pipeline, Points, before_store, evaluate, take_rows
from quantemu.formats import INT64, UINT64
from quantemu.jobs import ChainSum, Floats, MatmulJob, Requantize, SplitSum, Step
from quantemu.ops.operator import TensorRole
from quantemu.ops.scale_words import build_scale_words
from quantemu.reference.run import encode
from quantemu.reference.trace import Indices

_NAME = "untruncated scale"
_KEPT = "the scale kept all 23 fraction bits, where Fixpipe keeps 10"
_ROUNDED = "the scale was rounded to 10 fraction bits, as by roundMode 1, where it should be truncated"
_TRUNCATED = "the scale was truncated, as by roundMode 0, where it should be rounded"
_LOST_BITS = 13
# With fewer outputs to a scale, or fewer mismatches, a fit could pass off unrelated errors as lost bits.
_LEAST_OUTPUTS = 4
_LEAST_MISMATCHES = 8


def _other_words(words: NDArray[Any], scale: Floats) -> dict[str, NDArray[Any]]:
    """Return words with the same offsets, and with their scales made in each way."""
    scale = scale.reshape(words.shape if scale.size == words.size else -1)
    halves = {_KEPT: as_codes(np.ascontiguousarray(scale))}
    halves |= {
        how: build_scale_words(scale, None, mode).astype(np.uint32) for mode, how in enumerate((_TRUNCATED, _ROUNDED))
    }
    return {how: words >> np.uint64(32) << np.uint64(32) | low for how, low in halves.items()}


def _repacked(case: Case) -> Iterator[tuple[str, Case]]:
    """Where torch_npu packed a float32 scale, the case still has the bits that the word lacks."""
    for name, scale in case.unpacked.items():
        for detail, words in _other_words(case.inputs[name].codes(), scale.array()).items():
            if detail != _TRUNCATED:
                yield detail, case.with_inputs(**{name: case.inputs[name].with_array(words)})


def _raised(scales: Floats, low_bits: Indices) -> Floats:
    return (scales.view(np.int32) + low_bits.astype(np.int32)).view(np.float32)


def _raise_to_fit(job: MatmulJob, step: Step, dump: CodedArray, low_bits: Indices) -> None:
    """Raise the low bits, up to a carry, until no output falls short of the dump's.

    An output moves away from zero as its scale grows, so each mismatching element can bisect for itself.
    """
    wrong = differing(evaluate(job._replace(steps=(step._replace(values=_raised(step.values, low_bits)),))), dump)
    points, wanted = Points.of(job, *np.nonzero(wrong)), dump[wrong].values()
    sums, scales, short = (
        before_store(job._replace(steps=()))[wrong],
        points.take(step.values),
        np.full(wanted.size, -1),
    )
    for stride in 2 ** np.arange(_LOST_BITS, -1, -1):
        products = sums * _raised(scales, short + stride)
        got = decode(encode(products, job.store, points)[0], dump.dtype)
        short = np.where((wanted - got) * products > 0, short + stride, short)
    owners = points.take(np.arange(low_bits.size).reshape(low_bits.shape))
    np.maximum.at(low_bits.reshape(-1), owners, np.minimum(short + 1, 2**_LOST_BITS))


def _fitted(pipeline: Pipeline, job: MatmulJob, whole: RowSample) -> Iterator[Candidate]:
    """Recover the lost bits from the dump, where the case has only the word."""
    if len(pipeline.jobs) > 1 or len(job.steps) != 1 or whole.mismatches < _LEAST_MISMATCHES:
        return
    (step,), (name,) = job.steps, whole.sizes
    is_unsigned = isinstance(job.store, Requantize) and not job.store.signed.all()
    if is_unsigned or whole.sizes[name] < _LEAST_OUTPUTS * step.values.size:
        return

    def predict(sample: RowSample) -> Outputs:
        low_bits = np.zeros(step.values.shape, np.int64)
        for piece, rows in pipeline.row_blocks(sample.rows):
            _raise_to_fit(take_rows(job, rows), step, sample.dump[name][:, piece], low_bits)
        return sample.run(pipeline.changed(job, steps=(step._replace(values=_raised(step.values, low_bits)),)))

    detail = "the scale kept, or was rounded by, the 13 bits that its word drops (they were fitted to the dump)"
    yield Candidate((_NAME,), detail, predict, fitted=True)


def _given(detail: str, output: CodedArray) -> Candidate:
    return Candidate((_NAME,), detail, lambda sample: {output.name: output})


def untruncated_scales(pipeline: Pipeline, whole: RowSample) -> Iterator[Candidate]:
    case, job = pipeline.case, pipeline.matmul
    is_fixpipe = job is not None and any(step.fixpipe for step in job.steps)
    if is_fixpipe or (job and isinstance(job.sum, SplitSum | ChainSum)):
        for detail, variant in list(_repacked(case)) or [(_KEPT, case)]:
            yield candidate(_NAME, detail, pipeline.variant(variant, cut_scales=False))
    if job and is_fixpipe:
        yield from _fitted(pipeline, job, whole)
    for name, golden in whole.golden.items():
        if golden.dtype in (UINT64, INT64) and (scale := pipeline.input_name(TensorRole.SCALE)):
            words = golden.codes.reshape(case.outputs[name].shape)
            for detail, other in _other_words(words, case.inputs[scale].array()).items():
                yield _given(detail, replace(golden, codes=other.reshape(golden.codes.shape)))

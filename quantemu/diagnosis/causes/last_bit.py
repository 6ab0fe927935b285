"""What a correct chip may give, since it promises `exp` and divide only to one unit in the last place (ULP)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any, TypeVar

import numpy as np

from quantemu.diagnosis.causes.search import LAST_BIT, Candidate, Outputs, RowSample
from quantemu.diagnosis.outputs import CodedArray, Mask, as_codes, differing, pieces, ulp_distance
from quantemu.diagnosis.pipeline import (
    Pipeline,
    Points,
    RowJob,
    all_steps,
    before_store,
    epilogue_of,
    evaluate,
    take_rows,
)
from quantemu.formats import FP32
from quantemu.jobs import ConvertJob, Floats, MxJob, MxQuantize, Op, Quantize, Role, RowQuantize, Step
from quantemu.reference.activations import ChipMath, exp32
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.run import encode, stepped
from quantemu.reference.steps import apply_steps
from quantemu.reference.trace import Indices

_T = TypeVar("_T")

ULP_ERRORS = (0, 1, -1)
_INEXACT = (Op.DIVIDE, Op.DIVIDE_INTO, Op.SILU, Op.SIGMOID, Op.GELU)
_POINTS_AT_A_TIME = 1 << 13


def add_ulps(values: Floats, ulps: int) -> Floats:
    """Move each magnitude by so many steps. Zeros, infinities and NaN are exact results, and stay."""
    values = np.asarray(values, np.float32)
    moved = (values.view(np.int32) + np.int32(ulps)).view(np.float32)
    return np.where(np.isfinite(values) & (values != 0), moved, values)


def erring_math(errors: Iterator[int], *, spare_exact: bool = False) -> ChipMath:
    """Return an exp and a divide that are off by the next of `errors`. `spare_exact` spares exact quotients."""

    def divide(dividend: Floats, divisor: Floats) -> Floats:
        quotient = np.divide(dividend, divisor)
        moved = add_ulps(quotient, next(errors))
        return np.where(quotient.astype(np.float64) * divisor == dividend, quotient, moved) if spare_exact else moved

    return ChipMath(lambda values: add_ulps(exp32(values), next(errors)), divide)


def _under_each_error(compute: Callable[[ChipMath], _T], spare_exact: bool) -> Iterator[_T]:
    """Yield a result for every choice of an error for each exp and divide that `compute` calls, the exact one first."""
    used: list[int] = []

    def no_errors() -> Iterator[int]:
        while True:
            used.append(0)
            yield 0

    yield compute(erring_math(no_errors()))
    for errors in islice(product(ULP_ERRORS, repeat=len(used)), 1, None):
        yield compute(erring_math(iter(errors), spare_exact=spare_exact))


def _possible_values(job: ConvertJob, points: Points, spare_exact: bool) -> Floats:
    """Return what the store may be given at some points, as (choices of errors, points)."""
    return np.stack(list(_under_each_error(lambda math: stepped(job, points, math=math), spare_exact)))


def _reachable(job: ConvertJob, at: Sequence[Any], wanted: CodedArray, spare_exact: bool) -> Mask:
    """Tell for each of some elements whether errors in its own steps, or in those of its MX scale, give `wanted`."""
    store, points = job.store, Points.of(job, *at)
    values = _possible_values(job, points, spare_exact)
    if not isinstance(store, MxQuantize):
        assert not isinstance(store, RowQuantize)
        return np.asarray((encode(values, store, points)[0] == wanted.codes).any(axis=0))
    matrices, rows, columns = (index[:, None] for index in at)
    group = np.minimum(columns - columns % store.group + np.arange(store.group), job.x.shape[2] - 1)
    largest = np.abs(stepped(job, Points.of(job, matrices, rows, group))).argmax(axis=1)
    anchors = _possible_values(job, Points.of(job, at[0], at[1], group[np.arange(len(group)), largest]), spare_exact)
    # Beside its group's largest value, an element is quantized as it is in the whole group.
    pairs = np.stack(np.broadcast_arrays(values[:, None], anchors), axis=-1)
    codes, scales = quantize_blocks(pairs, 2, store.rule, Quantize(store.dtype))
    return np.asarray(((codes[..., 0] == wanted.codes) & (scales[..., 0] == wanted.scales)).any(axis=(0, 1)))


def _fits(job: ConvertJob, dump: CodedArray, spare_exact: bool) -> Mask:
    """Mark the elements that a job can give as the dump has them, along with all in their row that share a scale."""
    result, n = evaluate(job), job.x.shape[2]
    wrong = differing(result, dump)
    if any(step.op in _INEXACT for step in all_steps(job.steps)):
        places = np.flatnonzero(wrong)
        for piece in pieces(len(places), _POINTS_AT_A_TIME):
            at = np.unravel_index(places[piece], wrong.shape)
            near = ulp_distance(result[at], dump[at]) <= (16 if result.dtype is FP32 else 2)
            at = tuple(index[near] for index in at)
            wrong[at] = ~_reachable(job, at, dump[at], spare_exact)
    shared = job.store.group if isinstance(job.store, MxQuantize) else 1
    for step in job.steps:
        if step.role in (Role.QUANT_SCALE, Role.MULTIPLIER):
            shared = step.tile[1] if step.values.shape[-1:] > (1,) else n
    return ~np.logical_or.reduceat(wrong, np.arange(0, n, shared), axis=2).repeat(shared, axis=2)[..., :n]


def _with_row_scales(job: ConvertJob, spare_exact: bool) -> Iterator[tuple[ConvertJob, Floats]]:
    """Yield each set of row scales that a `RowQuantize` may find, and the job that then quantizes the rows.

    A job with another store comes back as it is.
    """
    store = job.store
    if not isinstance(store, RowQuantize):
        return iter([(job, np.empty(0, np.float32))])
    largest = np.abs(before_store(job)).argmax(axis=2, keepdims=True)
    matrices, rows, _ = np.indices(largest.shape)
    points = Points.of(job, matrices, rows, largest)

    def find(math: ChipMath) -> tuple[ConvertJob, Floats]:
        amax = np.abs(stepped(job, points, math=math))
        scales = apply_steps(amax, store.scale, points, math=math)
        if store.multiplier is None:
            step = Step("", Op.DIVIDE, scales, role=Role.QUANT_SCALE, exact_divide=store.exact_divide)
        else:
            step = Step("", Op.MULTIPLY, apply_steps(amax, store.multiplier, points, math=math), role=Role.MULTIPLIER)
        return job._replace(steps=(*job.steps, step, *store.steps), store=store.cast), scales

    return _under_each_error(find, spare_exact)


def _adopt(result: CodedArray, dump: CodedArray, where: Any, fits: Mask) -> int:
    """Give `result` the dump's bits in a part of it, wherever they fit. Return how many elements that changes."""
    changed = int(np.count_nonzero(differing(result[where], dump[where]) & fits))
    for ours, theirs in ((result.codes, dump.codes), (result.scales, dump.scales)):
        if ours is not None and theirs is not None:
            ours[where] = np.where(fits, theirs[where], ours[where])
    return changed


def _adopt_rows(job: RowJob, rows: Indices, pairs: list[tuple[CodedArray, CodedArray]], spare_exact: bool) -> int:
    """Adopt what some rows of a job can have. `pairs` are the result and dump of its codes, then of any row scales."""
    pending = np.any([differing(*pair).any(axis=2, keepdims=True) for pair in pairs], axis=0)
    bad, adopted = np.flatnonzero(pending.any(axis=(0, 2))), 0
    for fixed, scales in _with_row_scales(epilogue_of(take_rows(job, rows[bad])), spare_exact) if bad.size else ():
        trying = pending[:, bad] & (len(pairs) == 1 or as_codes(scales) == pairs[1][1].codes[:, bad])
        if (tried := np.flatnonzero(trying.any(axis=(0, 2)))).size:
            where = np.s_[:, bad[tried]]
            fits = _fits(take_rows(fixed, tried), pairs[0][1][where], spare_exact) & trying[:, tried]
            adopted += sum(_adopt(ours, theirs, where, fits[..., : ours.codes.shape[2]]) for ours, theirs in pairs)
            pending[where] &= ~fits.all(axis=2, keepdims=True)
        if not pending.any():
            break
    return adopted


def _nearest_to_dump(
    pipeline: Pipeline, sample: RowSample, is_unchanged: bool, spare_exact: bool
) -> tuple[Outputs, int]:
    """Return the pipeline's result with the dump's bits wherever a correct chip may have them, and how many that is."""
    (first, *others), result, adopted = sample.sizes, sample.run(pipeline), 0
    result |= {name: replace(result[name], codes=result[name].codes.copy()) for name in others}
    by_rows = [first, *others] if isinstance(pipeline.jobs[-1].store, RowQuantize) else [first]
    variants = _under_each_error(lambda math: pipeline.variant(divide=math.divide), spare_exact)
    for variant in variants if is_unchanged and pipeline.extremes else [pipeline]:
        job = variant.jobs[-1]
        assert not isinstance(job, MxJob)
        for name in others if pipeline.extremes else ():  # scales that were worked out between the jobs
            fits = ~differing(sample.view(variant.outputs())[name], sample.dump[name])
            adopted += _adopt(result[name], sample.dump[name], ..., fits)
        for piece, rows in pipeline.row_blocks(sample.rows):
            pairs = [(result[name][:, piece], sample.dump[name][:, piece]) for name in by_rows]
            adopted += _adopt_rows(job, rows, pairs, spare_exact)
    return result, adopted


def last_bit(pipeline: Pipeline, *, is_unchanged: bool) -> Iterator[Candidate]:
    """`is_unchanged` says that the jobs are still the case's own, so that they can be listed anew."""
    job = pipeline.jobs[-1]
    if isinstance(job, MxJob) or pipeline.run_last:
        return
    is_inexact = any(step.op in _INEXACT or step.role is Role.MULTIPLIER for step in all_steps(job.steps))
    if not is_inexact and not isinstance(job.store, RowQuantize):
        return

    def predict(sample: RowSample) -> Outputs:
        if next(iter(pipeline.case.outputs)) not in sample.sizes:
            return sample.run(pipeline)
        # No device has been seen to get an exact quotient wrong. A dump that needs only that has misrounded its ties.
        result, adopted = _nearest_to_dump(pipeline, sample, is_unchanged, spare_exact=True)
        if not adopted or all(output.has_bits_of(sample.dump[name]) for name, output in result.items()):
            return result
        return _nearest_to_dump(pipeline, sample, is_unchanged, spare_exact=False)[0]

    detail = "an exp or a divide was off by one unit in the last place"
    yield Candidate((LAST_BIT,), detail, predict, possible_on_chip=True)

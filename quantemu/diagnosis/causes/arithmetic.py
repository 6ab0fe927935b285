"""Roundings done otherwise, in another order, or not at all."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from quantemu import _kernels
from quantemu.chips import OPTIONS
from quantemu.diagnosis.causes.search import Candidate, candidate
from quantemu.diagnosis.outputs import as_codes, decode
from quantemu.diagnosis.pipeline import Pipeline, RowJob, before_store, epilogue_of, evaluate
from quantemu.formats import BF16, E4M3, E5M2, ELEMENTS, FP16, HIF8
from quantemu.jobs import (
    MX_BLOCK,
    BlockSum,
    CastFloat,
    ChainSum,
    CubeSum,
    IntegerSum,
    MatmulJob,
    MxJob,
    MxQuantize,
    Op,
    Quantize,
    Role,
    Rounding,
    RowQuantize,
    SplitSum,
    Step,
    Sum,
)
from quantemu.layouts import ceil_div
from quantemu.ops.operator import TensorRole
from quantemu.ops.plan import constant_step
from quantemu.ops.scale_rules import SCALE_ALGS, mx_rule
from quantemu.ops.scale_words import cut_scale
from quantemu.reference.activations import gelu_quotient

_SCALES = (Role.WEIGHT_SCALE, Role.TOKEN_SCALE, Role.BOTH_SCALES)
_MINUS_ZERO = np.full((1, 1, 1), -0.0, np.float32)
_LOOKALIKES = {FP16: BF16, BF16: FP16, E4M3: E5M2, E5M2: E4M3}

# How else a cast to a quantized dtype may round, and the steps before the cast that it takes.
_ROUNDINGS: dict[str, tuple[Rounding, tuple[Step, ...]]] = {
    "rounded ties to even": (Rounding.NEAREST_EVEN, ()),
    "rounded ties away from zero, as roundf does": (Rounding.NEAREST_AWAY, ()),
    "rounded ties toward zero": (Rounding.NEAREST_AWAY, (constant_step(Op.MULTIPLY, 1 - 2**-24),)),
    "rounded ties up, as floor(x + 0.5) does": (Rounding.DOWN, (constant_step(Op.ADD, 0.5),)),
    "rounded ties down, as ceil(x - 0.5) does": (Rounding.UP, (constant_step(Op.ADD, -0.5),)),
    "rounded toward zero": (Rounding.TOWARD_ZERO, ()),
    "rounded down": (Rounding.DOWN, ()),
    "rounded up": (Rounding.UP, ()),
}


def _separate_scales(pipeline: Pipeline, job: MatmulJob) -> tuple[Step, Step, tuple[Step, ...]] | None:
    """Return the weight's scale, the token's, and the steps after them, if the two could trade places."""
    places = [at for at, step in enumerate(job.steps) if step.role in _SCALES and not step.fixpipe]
    if not places or any(step.role not in (*_SCALES, Role.CONSTANT) for step in job.steps[: places[-1]]):
        return None
    steps = {job.steps[at].role: job.steps[at] for at in places}
    weight, token = steps.get(Role.WEIGHT_SCALE), steps.get(Role.TOKEN_SCALE)
    if weight is not None and weight.factor is not None:
        token = Step(
            str(pipeline.input_name(TensorRole.TOKEN_SCALE)), Op.MULTIPLY, weight.factor, role=Role.TOKEN_SCALE
        )
        weight = weight._replace(name=str(pipeline.input_name(TensorRole.WEIGHT_SCALE)), factor=None)
    return None if weight is None or token is None else (weight, token, job.steps[places[-1] + 1 :])


def _scale_orders(pipeline: Pipeline, job: MatmulJob, has_option: bool) -> Iterator[Candidate]:
    """`has_option` says that the chip itself has both the sequential and the premultiplied order."""
    if (scales := _separate_scales(pipeline, job)) is None:
        return
    weight, token, rest = scales
    both = weight._replace(name=f"{token.name} * {weight.name}", factor=token.values)
    for option, formula, steps in (
        ("sequential", f"(sum * {weight.name}) * {token.name}", (weight, constant_step(Op.ADD, 0), token)),
        ("premultiplied", f"sum * ({both.name})", (both,)),
        (None, f"(sum * {token.name}) * {weight.name}", (token, weight)),
    ):
        if (steps[0].role, steps[0].factor is None) != (job.steps[0].role, job.steps[0].factor is None):
            is_option = has_option and option is not None
            detail = f"the scales were applied as {formula}" + f", as by the option scale_order={option}" * is_option
            other = pipeline.changed(job, steps=(*steps, *rest))
            yield candidate("scale order", detail, other, possible_on_chip=is_option)


def _cut_scale(pipeline: Pipeline, job: MatmulJob) -> Iterator[Candidate]:
    for at, step in enumerate(job.steps):
        if step.role is Role.WEIGHT_SCALE and not step.fixpipe:
            steps = (*job.steps[:at], step._replace(values=cut_scale(step.values)), *job.steps[at + 1 :])
            name = pipeline.input_name(TensorRole.WEIGHT_SCALE)
            detail = f"{name} was cut to 10 fraction bits, as in a scale word, where this mode uses all of them"
            yield candidate("truncated scale", detail, pipeline.changed(job, steps=steps))


def _accumulators(pipeline: Pipeline, job: MatmulJob) -> Iterator[Candidate]:
    rule = job.sum
    if isinstance(rule, CubeSum | BlockSum) and ELEMENTS[job.a.dtype].lowest is None:
        for option in ("accumulator", "accumulator_bits")[: 1 + (rule.accumulator == "truncating")]:
            for value in OPTIONS[option]:
                if value != getattr(rule, option):
                    changes: dict[str, Any] = {option: value}
                    other = pipeline.changed(job, sum=rule._replace(**changes))
                    detail = f"the products were summed as by the option {option}={value}"
                    yield candidate("accumulator", detail, other, possible_on_chip=True)


def _bias_faults(pipeline: Pipeline, job: MatmulJob) -> Iterator[Candidate]:
    rule: Sum = job.sum
    steps = tuple(step for step in job.steps if step.role is not Role.BIAS)
    now, values = next(((at, s.values) for at, s in enumerate(job.steps) if s.role is Role.BIAS), (None, None))
    if isinstance(rule, IntegerSum) and rule.bias is not None:
        values, rule, now = rule.bias.astype(np.float32), rule._replace(bias=None), 0
    elif isinstance(rule, CubeSum) and rule.start is not None:
        values, rule = rule.start, rule._replace(start=None)
    elif isinstance(rule, BlockSum) and rule.start.any():
        values, rule = rule.start, rule._replace(start=_MINUS_ZERO)
    elif isinstance(rule, CubeSum | BlockSum) and values is not None:
        first = pipeline.changed(job, sum=rule._replace(start=values), steps=steps)
        yield candidate("bias position", "the sum started from the bias", first)
    if values is None:
        return
    bias, unbiased = Step("bias", Op.ADD, values, role=Role.BIAS), pipeline.changed(job, sum=rule, steps=steps)
    places = {at: f"before the multiply by {step.name}" for at, step in enumerate(steps) if step.role in _SCALES}
    end = next((at for at, step in enumerate(steps) if step.role is Role.ACTIVATION), len(steps))
    places |= {end: "after scaling"} if places else {0: "after the sum, not as its start"}
    for at, place in places.items():
        if at != now:
            # That the matrix unit starts from the bias was never measured.
            unmeasured = at == 0 and isinstance(job.sum, CubeSum) and job.sum.start is not None
            other = pipeline.changed(job, sum=rule, steps=(*steps[:at], bias, *steps[at:]))
            yield candidate("bias position", f"the bias was added {place}", other, possible_on_chip=unmeasured)
    if steps and steps[0].factor is not None and (scales := _separate_scales(pipeline, job._replace(steps=steps))):
        between = pipeline.changed(job, sum=rule, steps=(scales[0], bias, scales[1], *scales[2]))
        yield candidate("bias position", f"the bias was added before the multiply by {scales[1].name}", between)
    yield candidate("missing bias", "the bias was never added", unbiased)


def _overflow(pipeline: Pipeline, job: MatmulJob) -> Iterator[Candidate]:
    is_fixpipe = isinstance(job.store, CastFloat) and job.store.nan_to_zero and job.store.dtype is FP16
    if is_fixpipe or isinstance(job.sum, SplitSum | ChainSum):
        field = "store" if is_fixpipe else "sum"
        part = getattr(job, field)
        detail = f"float16 overflowed as by the option fixpipe_overflow={'inf' if part.saturate else 'saturate'}"
        other = pipeline.changed(job, **{field: part._replace(saturate=not part.saturate)})
        yield candidate("fixpipe overflow", detail, other, possible_on_chip=True)


def _run_toward_zero(job: RowJob) -> None:
    """Take one step back wherever rounding to nearest went away from zero."""
    exact, nearest = before_store(job), evaluate(job)
    as_codes(job.out)[...] -= np.abs(decode(nearest.codes, nearest.dtype)) > np.abs(exact)


def _run_without_bfloat16(job: RowJob) -> None:
    quotients = gelu_quotient(before_store(job._replace(steps=job.steps[:-1])))
    _kernels.run_job(epilogue_of(job, quotients)._replace(x=quotients, steps=()))


def _run_in_groups_of_64(job: MxJob) -> None:
    outer, pairs, inner, _ = job.scales.shape
    scales = np.zeros((outer, ceil_div(pairs, 2), inner, 2), np.uint8)
    _kernels.run_job(job._replace(block=2 * MX_BLOCK, scales=scales))
    job.scales[...] = scales.swapaxes(2, 3).reshape(outer, -1, inner, 1)[:, :pairs]


def _casts(pipeline: Pipeline, job: RowJob | MxJob) -> Iterator[Candidate]:
    store = job.store
    cast = store.cast if isinstance(store, RowQuantize) else store

    def with_cast(steps: tuple[Step, ...] = (), **fields: Any) -> Pipeline:
        if isinstance(store, RowQuantize):
            row_store = store._replace(cast=store.cast._replace(**fields), steps=store.steps + steps)
            return pipeline.changed(job, store=row_store)
        more = {} if isinstance(job, MxJob) else {"steps": job.steps + steps}
        return pipeline.changed(job, store=store._replace(**fields), **more)

    if isinstance(cast, Quantize) and cast.dtype is not HIF8 and cast.saturate:
        for detail, (rounding, steps) in _ROUNDINGS.items():
            applies = not steps or (ELEMENTS[cast.dtype].lowest is not None or steps[0].op is Op.MULTIPLY)
            if applies and (not isinstance(job, MxJob) if steps else rounding is not cast.rounding):
                yield candidate("rounding mode", f"the cast {detail}", with_cast(steps, rounding=rounding))
    if isinstance(cast, CastFloat | Quantize | MxQuantize) and (other := _LOOKALIKES.get(cast.dtype)):
        detail = f"the result was stored as {ELEMENTS[other].name}, where the call says {ELEMENTS[cast.dtype].name}"
        yield candidate("other dtype", detail, with_cast(dtype=other))
    if isinstance(cast, CastFloat) and cast.dtype in (FP16, BF16):
        detail = f"the result was cut to {ELEMENTS[cast.dtype].name} toward zero, where it should be rounded to nearest"
        yield candidate("truncated output", detail, replace(pipeline, run_last=_run_toward_zero))


def _skipped_roundings(pipeline: Pipeline, job: RowJob) -> Iterator[Candidate]:
    if job.steps and job.steps[-1].op is Op.GELU:
        detail = "GELU's float32 result was quantized without being rounded to bfloat16 first"
        yield candidate("no bf16 step", detail, replace(pipeline, run_last=_run_without_bfloat16))
    for op, name, dtype in ((Op.ROUND_BFLOAT16, "bf16", "bfloat16"), (Op.ROUND_FLOAT16, "fp16", "float16")):
        for holder in (job, job.store):
            if isinstance(holder, RowJob | RowQuantize) and any(step.op is op for step in holder.steps):
                kept = tuple(step for step in holder.steps if step.op is not op)
                fields = {"steps": kept} if holder is job else {"store": holder._replace(steps=kept)}
                detail = f"a float32 value was quantized without being rounded to {dtype} first"
                yield candidate(f"no {name} step", detail, pipeline.changed(job, **fields))


def _mx_scales(pipeline: Pipeline, job: RowJob | MxJob, has_option: bool) -> Iterator[Candidate]:
    store = job.store
    if isinstance(job, MxJob):
        rule, dtype = job.rule, job.store.dtype
        if job.block == MX_BLOCK:
            wide = replace(pipeline, run_last=_run_in_groups_of_64)
            yield candidate("MX group size", "one scale served 64 outputs", wide)
    elif isinstance(store, MxQuantize):
        rule, dtype, group = store.rule, store.dtype, 3 * MX_BLOCK - store.group
        detail = f"one scale served {group} outputs" + f", as by the option mx_output_group={group}" * has_option
        yield candidate("MX group size", detail, pipeline.changed(job, store=store._replace(group=group)))
    else:
        return
    for algorithm in SCALE_ALGS[dtype]:
        if (other := mx_rule(dtype, algorithm, 0.0)).rule is not rule.rule:
            fields = {"store": store._replace(rule=other)} if isinstance(store, MxQuantize) else {"rule": other}
            detail = f"the MX scales were chosen as by scaleAlg {algorithm}"
            yield candidate("other scaleAlg", detail, pipeline.changed(job, **fields))


def arithmetic_faults(pipeline: Pipeline, options: Collection[str]) -> Iterator[Candidate]:
    """`options` are those that make a difference to this call."""
    if matmul := pipeline.matmul:
        yield from _scale_orders(pipeline, matmul, "scale_order" in options)
        for faults in (_cut_scale, _accumulators, _bias_faults, _overflow):
            yield from faults(pipeline, matmul)
    last = pipeline.jobs[-1]
    yield from _casts(pipeline, last)
    if not isinstance(last, MxJob):
        yield from _skipped_roundings(pipeline, last)
    yield from _mx_scales(pipeline, last, "mx_output_group" in options)

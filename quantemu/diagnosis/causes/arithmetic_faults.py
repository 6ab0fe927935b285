"""A matmul's roundings done otherwise, or in another order."""

from collections.abc import Iterator

import numpy as np

from quantemu.chips import OPTIONS
from quantemu.diagnosis.causes.candidate import Candidate, modelled
from quantemu.diagnosis.causes.model import Model
from quantemu.formats import BF16, ELEMENTS, FP16
from quantemu.jobs import BlockSum, CastFloat, CubeSum, IntegerSum, MxQuantize, Op, Role, SplitSum, Step, Sum
from quantemu.ops.scale_words import cut_scale

_SCALES = (Role.WEIGHT_SCALE, Role.TOKEN_SCALE, Role.BOTH_SCALES)
_MINUS_ZERO = np.full((1, 1, 1), -0.0, np.float32)


def _accumulators(model: Model) -> Iterator[Candidate]:
    rule = model.job.sum
    if isinstance(rule, CubeSum | BlockSum) and ELEMENTS[model.job.a.dtype].lowest is None:
        for name in map(str, OPTIONS["accumulator"]):
            if name != rule.accumulator:
                other = model.changed(sum=rule._replace(accumulator=name))
                detail = f"the products were summed as by the option accumulator={name}"
                yield modelled("accumulator", detail, other, possible_on_chip=True)


def _scale_orders(model: Model, has_option: bool) -> Iterator[Candidate]:
    """`has_option` says that the chip itself has both the sequential and the premultiplied order."""
    steps = model.job.steps
    scales = [step for step in steps if step.role in (Role.WEIGHT_SCALE, Role.TOKEN_SCALE) and not step.fixpipe]
    if not scales or steps[0] is not scales[0] or (len(scales) == 1 and scales[0].factor is None):
        return
    if any(step.role is Role.BIAS for step in steps[:-1]):  # between the scales, so that they cannot trade places
        return
    channel = Step("x2Scale", Op.MULTIPLY, scales[0].values, role=Role.WEIGHT_SCALE)
    token = (
        scales[1] if scales[0].factor is None else Step("x1Scale", Op.MULTIPLY, scales[0].factor, role=Role.TOKEN_SCALE)
    )
    bias = tuple(step for step in steps if step.role is Role.BIAS)
    if scales[0].factor is None:
        option, formula = "premultiplied", "sum * (x1Scale * x2Scale)"
        other: tuple[Step, ...] = (channel._replace(name="x1Scale * x2Scale", factor=token.values),)
    else:
        option, formula = "sequential", "(sum * x2Scale) * x1Scale"
        other = (channel, Step("+0", Op.ADD, -_MINUS_ZERO), token)
    detail = f"the scales were applied as {formula}" + (f", as by the option scale_order={option}" * has_option)
    yield modelled("scale order", detail, model.changed(steps=(*other, *bias)), possible_on_chip=has_option)
    detail = "the scales were applied as (sum * x1Scale) * x2Scale"
    yield modelled("scale order", detail, model.changed(steps=(token, channel, *bias)))


def _cut_scale(model: Model) -> Iterator[Candidate]:
    for at, step in enumerate(steps := model.job.steps):
        if step.role is Role.WEIGHT_SCALE and not step.fixpipe:
            cut = step._replace(values=cut_scale(step.values))
            detail = "x2Scale was cut to 10 fraction bits, as in a scale word, where this mode uses all of them"
            yield modelled("truncated scale", detail, model.changed(steps=(*steps[:at], cut, *steps[at + 1 :])))


def _bias_positions(model: Model) -> Iterator[Candidate]:
    job = model.job
    rule: Sum = job.sum
    steps = [step for step in job.steps if step.role is not Role.BIAS]
    values = next((step.values for step in job.steps if step.role is Role.BIAS), None)
    now = None if values is None else len(steps)
    if isinstance(rule, IntegerSum) and rule.bias is not None and steps:
        values, rule, now = rule.bias.astype(np.float32), rule._replace(bias=None), 0
    elif isinstance(rule, CubeSum) and rule.start is not None:
        values, rule = rule.start, rule._replace(start=None)
    elif isinstance(rule, BlockSum) and rule.start.any():
        values, rule = rule.start, rule._replace(start=_MINUS_ZERO)
    elif isinstance(rule, CubeSum | BlockSum) and values is not None:
        first = model.changed(sum=rule._replace(start=values), steps=tuple(steps))
        yield modelled("bias position", "the sum started from the bias", first)
    if values is None:
        return
    scales = [at for at, step in enumerate(steps) if step.role in _SCALES]
    places = {at: f"before the multiply by {steps[at].name}" for at in scales}
    places[len(steps) if scales else 0] = "after scaling" if scales else "after the sum, not as its start"
    for at, place in places.items():
        if at != now:
            moved = (*steps[:at], Step("bias", Op.ADD, values, role=Role.BIAS), *steps[at:])
            # That the matrix unit starts from the bias was never measured.
            unmeasured = at == 0 and isinstance(job.sum, CubeSum) and job.sum.start is not None
            other = model.changed(sum=rule, steps=moved)
            yield modelled("bias position", f"the bias was added {place}", other, possible_on_chip=unmeasured)
    if len(steps) == 1 and steps[0].factor is not None:  # a bias between the scales undoes their premultiplying
        channel, token = Step("x2Scale", Op.MULTIPLY, steps[0].values), Step("x1Scale", Op.MULTIPLY, steps[0].factor)
        between = model.changed(sum=rule, steps=(channel, Step("bias", Op.ADD, values, role=Role.BIAS), token))
        yield modelled("bias position", "the bias was added before the multiply by x1Scale", between)


def _lost_bias(model: Model) -> Iterator[Candidate]:
    rule, steps = model.job.sum, tuple(step for step in model.job.steps if step.role is not Role.BIAS)
    if isinstance(rule, IntegerSum) and rule.bias is not None:
        rule = rule._replace(bias=None)
    elif isinstance(rule, CubeSum) and rule.start is not None:
        rule = rule._replace(start=None)
    elif isinstance(rule, BlockSum) and rule.start.any():
        rule = rule._replace(start=_MINUS_ZERO)
    elif len(steps) == len(model.job.steps):
        return
    yield modelled("missing bias", "the bias was never added", model.changed(sum=rule, steps=steps))


def _stores(model: Model) -> Iterator[Candidate]:
    rule, store = model.job.sum, model.job.store
    if isinstance(store, CastFloat) and store.dtype in (FP16, BF16):
        detail = (
            f"the result was cut to {ELEMENTS[store.dtype].name} toward zero, where it should be rounded to nearest"
        )
        yield modelled("truncated output", detail, model._replace(truncates=True))
    if isinstance(store, MxQuantize):
        detail = "GELU's float32 result was quantized without being rounded to bfloat16 first"
        yield modelled("no bf16 step", detail, model._replace(skips_bfloat16=True))
        (group,) = {int(size) for size in OPTIONS["mx_output_group"]} - {store.group}
        detail = f"one scale served {group} outputs, as by the option mx_output_group={group}"
        yield modelled("MX group size", detail, model.changed(store=store._replace(group=group)))
    elif isinstance(rule, SplitSum):
        yield _overflow(model.changed(sum=rule._replace(saturate=not rule.saturate)), not rule.saturate)
    elif isinstance(store, CastFloat) and store.nan_to_zero and store.dtype is FP16:
        yield _overflow(model.changed(store=store._replace(saturate=not store.saturate)), not store.saturate)


def _overflow(model: Model, saturates: bool) -> Candidate:
    detail = f"float16 overflowed as by the option fixpipe_overflow={'saturate' if saturates else 'inf'}"
    return modelled("fixpipe overflow", detail, model, possible_on_chip=True)


def arithmetic_faults(model: Model, has_both_orders: bool) -> Iterator[Candidate]:
    yield from _scale_orders(model, has_both_orders)
    yield from _cut_scale(model)
    yield from _accumulators(model)
    yield from _bias_positions(model)
    yield from _lost_bias(model)
    yield from _stores(model)

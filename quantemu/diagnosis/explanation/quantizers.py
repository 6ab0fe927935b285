"""Tracing one element of a quantizer, or one scale word."""

import numpy as np

from quantemu.cases import Case
from quantemu.diagnosis.explanation.stages import Stage, Trace
from quantemu.diagnosis.jobs_of import scale_owners
from quantemu.evidence import EVIDENCE, evidence_for
from quantemu.jobs import ConvertJob, MxJob, Role
from quantemu.ops.quantizers.base import Quantizer
from quantemu.ops.scale_words import word_offsets
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.run import encode
from quantemu.reference.steps import apply_steps
from quantemu.reference.trace import Window

_ONLY = np.zeros(1, np.int64)


def _trace_mx(job: MxJob, flat: int) -> list[Stage]:
    outer, along, inner = map(int, np.unravel_index(flat, job.x.shape))
    first = along - along % job.block
    block = job.x[outer, first : first + job.block, inner][None]
    trace = Trace(Window(0, _ONLY, np.arange(block.size)), along - first)
    trace.add("x", block, None)
    quantize_blocks(block.astype(np.float32), job.block, job.rule, job.store, trace.mx_observer(job.store))
    return trace.stages


def trace_quantizer(quantizer: Quantizer, flat: int) -> list[Stage]:
    """`flat` is a position in x."""
    outputs, before = quantizer.allocate(), 0
    for job in quantizer.jobs(outputs):  # each takes the next run of x
        if flat < before + job.x.size:
            break
        before += job.x.size
    if not isinstance(job, ConvertJob):
        return _trace_mx(job, flat)
    problem, row, column = map(int, np.unravel_index(flat - before, job.x.shape))
    trace = Trace(Window(problem, _ONLY + row, _ONLY + column))
    values = job.x[problem, row : row + 1, column : column + 1]
    trace.add("x", values, None)
    values = values.astype(np.float32)
    smoothing = [step for step in job.steps if step.role is Role.SMOOTHING]
    for step in smoothing:
        values = trace.apply(values, step)
    owners = scale_owners(quantizer)
    if owners is not None:
        owner = owners.flat[flat]
        shared = (owners == owner).reshape(-1)[before : before + job.x.size].reshape(job.x.shape)[problem]
        group = Window(problem, np.flatnonzero(shared.any(axis=1)), np.flatnonzero(shared.any(axis=0)))
        members = apply_steps(group.take(job.x).astype(np.float32), smoothing, group)
        trace.add("the highest that shares its scale", members.max(), None)
        trace.add("the lowest that shares its scale", members.min(), None)
        for result, output in zip(quantizer.results[1:], outputs[1:], strict=True):
            trace.add(result.name, output.flat[owner], EVIDENCE["vector"])
    for step in job.steps[len(smoothing) :]:
        if step.role is Role.MULTIPLIER:
            trace.add(step.name, trace.window.take(step.values, step.tile), EVIDENCE["divide"])
        values = trace.apply(values, step, show_operand=owners is None)
    trace.add_stored(encode(values, job.store, trace.window)[0], job.store.dtype, evidence_for(job.store))
    return trace.stages


def trace_scale_word(case: Case, flat: int) -> list[Stage]:
    trace, evidence = Trace(Window(0, _ONLY, _ONLY)), EVIDENCE["fixpipe_scale"]
    word = case.run()["out"].codes().flat[flat]
    given = {name: tensor.array().flat[flat % tensor.desc.size] for name, tensor in case.inputs.items()}
    trace.add("scale", given["scale"], None)
    trace.add("with 10 fraction bits", np.array(word).astype(np.uint32).view(np.float32), evidence)
    if "offset" in given:
        trace.add("offset", given["offset"], None)
        trace.add("rounded, and clamped to 9 bits", word_offsets(given["offset"]), EVIDENCE["requantize"])
    trace.add("stored as a word", word, evidence)
    return trace.stages

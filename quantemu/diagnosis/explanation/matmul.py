"""Tracing one element of a matmul through the NumPy reference."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.diagnosis.explanation.stages import Stage, Trace
from quantemu.diagnosis.slices import stored_dtype
from quantemu.evidence import EVIDENCE, evidence_for
from quantemu.formats import INT8, UINT8
from quantemu.jobs import (
    MX_BLOCK,
    OFFSET_GROUP,
    SCALE_BLOCK,
    BlockSum,
    CubeSum,
    Floats,
    IntegerSum,
    MatmulJob,
    MxQuantize,
    OffsetSum,
    Quantize,
    Requantize,
    Role,
    SplitSum,
    StoreInt32,
)
from quantemu.reference.casts import round_to
from quantemu.reference.operands import read_values
from quantemu.reference.run import encode
from quantemu.reference.sums import scale_weights, sum_products
from quantemu.reference.trace import Window, pick

# The wording of each value that the reference reports, for each kind of sum.
_BLOCKS = {
    "start": "the sum's start",
    "block scale": "the two MX scales' product",
    "block big": "largest product",
    "block s": "sum of the products",
    "block t": "the block's term",
    "block u": "aligned with the running sum, and added",
    "block acc": "running sum",
}
_HALVES = {"sum": "integer sum", "product": "times x2Scale", "term": "as float16", "total": "float16 running sum"}
_LABELS: dict[type, dict[str, str]] = {
    IntegerSum: {"dot": "sum of the products", "dot plus bias": "plus bias", "sum": "as int32"},
    CubeSum: _BLOCKS | {"sum": "the whole sum"},
    BlockSum: _BLOCKS
    | {
        "group sum": "the group's sum as float32",
        "group scale": "x1Scale * x2Scale",
        "group term": "the sum times that product",
        "group total": "running total",
        "sum": "the whole sum",
    },
    SplitSum: {f"{half} {name}": f"{half} half: {label}" for half in ("high", "low") for name, label in _HALVES.items()}
    | {"sum": "16 * high + low"},
    OffsetSum: {
        "group sum": "the group's sum as float32",
        "group correction": "x2Offset * the sum of x1",
        "group difference": "the sum minus that product",
        "group term": "times x2Scale",
        "group total": "running total",
        "sum": "the whole sum",
    },
}


def _span(index: int, length: int, k: int) -> tuple[int, int]:
    return index * length, min((index + 1) * length, k) - 1


def _trace_weights(trace: Trace, job: MatmulJob, scales: NDArray[Any], block: int) -> None:
    """Show both roundings of each magnitude among a block's FP4 weights."""
    k, column = _span(block, MX_BLOCK, job.k), trace.window.columns
    weights = read_values(job.b, trace.window.problem, column, job.k)[0, k[0] : k[1] + 1]
    scale, evidence = pick(scales, block, column), EVIDENCE["weight_cast"]
    trace.add("x2Scale", scale, None, k)
    for weight in np.unique(np.abs(weights[weights != 0])):
        product = round_to(weight * scale.astype(np.float64), scale.dtype).astype(scale.dtype)
        trace.add(f"times the weight {weight:g}, as {scale.dtype}", product, evidence, k)
        trace.add("as float8_e4m3fn", scale_weights(weight, scale).astype(ml_dtypes.float8_e4m3fn), evidence, k)


def _trace_sum(trace: Trace, job: MatmulJob) -> NDArray[Any]:
    rule = job.sum
    group = rule.group if isinstance(rule, SplitSum) else SCALE_BLOCK if isinstance(rule, BlockSum) else OFFSET_GROUP
    begun = set()

    def observe(name: str, values: NDArray[Any], index: int | None) -> None:
        evidence, label, in_block = evidence_for(rule), _LABELS[type(rule)][name], name.startswith("block")
        if in_block and isinstance(rule, BlockSum):
            evidence = evidence_for(CubeSum(rule.accumulator))
        if name == "sum" and isinstance(rule, IntegerSum) and rule.shifts is not None:
            evidence, label = EVIDENCE["pre_shift"], "shifted as the scale word asks"
        if index is None:
            trace.add(label, values, evidence)
            return
        if isinstance(rule, CubeSum) and rule.weight_scales is not None and index not in begun:
            begun.add(index)
            _trace_weights(trace, job, rule.weight_scales, index)
        trace.add(label, values, evidence, _span(index, MX_BLOCK if in_block else group, job.k))

    return sum_products(job, trace.window, observe)


def _trace_requantize(trace: Trace, values: Floats, store: Requantize) -> None:
    clamped = np.clip(np.rint(np.where(np.isnan(values), 0, values)), -256, 255).astype(np.int32)
    offsets, evidence = trace.window.take(store.offsets), evidence_for(store)
    trace.add("rounded, and clamped to 9 bits", clamped, evidence)
    trace.add("the scale word's offset", offsets, None)
    trace.add("plus the offset", clamped + offsets, evidence)
    dtype = INT8 if trace.own(trace.window.take(store.signed)) else UINT8
    trace.add_stored(encode(values, store, trace.window)[0], dtype, evidence)


def trace_matmul(job: MatmulJob, uncut: MatmulJob, flat: int) -> list[Stage]:
    """`uncut` is the same job with all the bits of its Fixpipe scales, and `flat` a position in the output."""
    problem, row, column = map(int, np.unravel_index(flat, (*job.out.shape[:2], job.n)))
    if job.row_ends is not None:
        problem = int(np.searchsorted(job.row_ends, row, side="right"))
    store = job.store
    width = store.group if isinstance(store, MxQuantize) else 1
    trace = Trace(Window(problem, np.array([row]), column - column % width + np.arange(width)), column % width)
    values = _trace_sum(trace, job)
    if not isinstance(store, StoreInt32) and values.dtype != np.float32:
        values = values.astype(np.float32)
        trace.add("as float32", values, evidence_for(job.steps[0]))
    for step, whole in zip(job.steps, uncut.steps, strict=True):
        if step.fixpipe:
            evidence = EVIDENCE["vector"] if step.role is Role.BOTH_SCALES else None
            trace.add(step.name, trace.window.take(whole.values), evidence)
            trace.add("cut to 10 fraction bits", trace.window.take(step.values), evidence_for(step))
        values = trace.apply(values, step, show_operand=not step.fixpipe)
    if isinstance(store, MxQuantize):
        encode(values, store, trace.window, trace.mx_observer(Quantize(store.dtype)))
    elif isinstance(store, Requantize):
        _trace_requantize(trace, values, store)
    else:
        trace.add_stored(encode(values, store, trace.window)[0], stored_dtype(job), evidence_for(store))
    return trace.stages

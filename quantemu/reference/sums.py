"""Every way of summing products along k."""

from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, FP16
from quantemu.jobs import (
    MX_BLOCK,
    OFFSET_GROUP,
    SCALE_BLOCK,
    BlockSum,
    CastFloat,
    ChainSum,
    CubeSum,
    Floats,
    IntegerSum,
    Ints,
    MatmulJob,
    OffsetSum,
    SplitSum,
)
from quantemu.reference.accumulators import ACCUMULATORS, Accumulator, cube, with_width
from quantemu.reference.casts import cast_float, round_to
from quantemu.reference.exact import Reals
from quantemu.reference.operands import read_values
from quantemu.reference.trace import Observer, Window, ignore, pick

Integers = NDArray[np.int64]


@np.errstate(all="ignore")
def sum_products(
    job: MatmulJob, window: Window, observe: Observer = ignore, accumulators: Mapping[str, Accumulator] = ACCUMULATORS
) -> Ints | Floats:
    """Return a window's sums: int32 for an `IntegerSum`, and float32 for the rest."""
    a = read_values(job.a, window.problem, window.rows, job.k)
    b = read_values(job.b, window.problem, window.columns, job.k)
    total: Ints | Floats
    match job.sum:
        case IntegerSum():
            total = integer_sum(a, b, job.sum, window, observe)
        case CubeSum():
            total = cube_sum(a, b, job.sum, accumulators[job.sum.accumulator], window, observe)
        case BlockSum():
            is_integer = ELEMENTS[job.a.dtype].lowest is not None
            accumulator = (
                None if is_integer else with_width(accumulators[job.sum.accumulator], job.sum.accumulator_bits)
            )
            total = block_sum(a, b, job.sum, accumulator, window, observe)
        case ChainSum():
            total = chain_sum(a, b, job.sum, window, observe)
        case SplitSum():
            total = split_sum(a, b, job.sum, window, observe)
        case OffsetSum():
            total = offset_sum(a, b, job.sum, window, observe)
    observe("sum", total, None)
    return total


def dot(a: NDArray[Any], b: NDArray[Any]) -> Integers:
    """Return the exact sums of products of integers, a (rows, k) and b (columns, k)."""
    return a.astype(np.int64) @ b.astype(np.int64).T


def shift_down(sums: Integers, shifts: Ints) -> Integers:
    """Shift right and clamp to 16 bits wherever the shift is not 0."""
    return np.where(shifts != 0, np.clip(sums >> shifts, -(2**15), 2**15 - 1), sums)


def _groups(k: int, size: int) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(begin, begin + size) for begin in range(0, k, size))


def integer_sum(a: Reals, b: Reals, rule: IntegerSum, window: Window, observe: Observer = ignore) -> Ints:
    total = dot(a, b)
    observe("dot", total, None)
    if rule.bias is not None:
        total = total + window.take(rule.bias)
        observe("dot plus bias", total, None)
    total = np.clip(total, -(2**31), 2**31 - 1)
    if rule.shifts is not None:
        total = shift_down(total, window.take(rule.shifts))
    return total.astype(np.int32)


def scale_weights(b: Reals, scales: NDArray[Any]) -> Reals:
    """Multiply weights by their scales, and round to the scales' dtype and then to E4M3, which overflows to NaN."""
    weights = round_to(round_to(b * scales.astype(np.float64), scales.dtype), ml_dtypes.float8_e4m3fn)
    return np.where(np.isinf(weights), np.nan, weights).astype(np.float64)


def cube_sum(
    a: Reals, b: Reals, rule: CubeSum, accumulator: Accumulator, window: Window, observe: Observer = ignore
) -> Floats:
    block_of = np.arange(a.shape[1]) // MX_BLOCK
    accumulator = with_width(accumulator, rule.accumulator_bits)
    b = b * 2.0**rule.b_exponent
    if rule.weight_scales is not None:
        b = scale_weights(b, pick(rule.weight_scales, window.problem, block_of, window.columns[:, None]))
    scales = None
    if rule.a_scales is not None and rule.b_scales is not None:
        pair, slot = np.divmod(np.arange((block_of[-1] | 1) + 1), 2)  # whole pairs
        scales = (
            pick(rule.a_scales, window.problem, window.rows[:, None], pair, slot),
            pick(rule.b_scales, window.problem, window.columns[:, None], pair, slot),
        )
    if rule.start is None:
        return cube(a, b, accumulator, 0.0, scales, observe)
    start = window.take(rule.start)
    observe("start", start, None)
    return cube(a, b, accumulator, start, scales, observe)


def block_sum(
    a: Reals, b: Reals, rule: BlockSum, accumulator: Accumulator | None, window: Window, observe: Observer = ignore
) -> Floats:
    """`accumulator` is None for integers."""
    total = window.take(rule.start)
    observe("start", total, None)
    for group, span in _groups(a.shape[1], SCALE_BLOCK):
        if accumulator is None:
            v = dot(a[:, span], b[:, span]).astype(np.float32)
        else:
            v = cube(a[:, span], b[:, span], accumulator, observe=observe, first_block=span.start // MX_BLOCK)
        a_scale = pick(rule.a_scales, window.problem, window.rows[:, None], group)
        scale = a_scale * pick(rule.b_scales, window.problem, group, window.columns[None, :] // SCALE_BLOCK)
        term = v * scale
        total = total + term
        for name, values in {"sum": v, "scale": scale, "term": term, "total": total}.items():
            observe(f"group {name}", values, group)
    return total


def _chains(
    parts: Mapping[str, NDArray[Any]], b: Reals, rule: ChainSum | SplitSum, window: Window, observe: Observer
) -> list[Floats]:
    """Return the running sum of each left matrix in `parts`, whose values are observed under its name."""
    store = CastFloat(FP16, nan_to_zero=True, saturate=rule.saturate)
    totals: dict[str, NDArray[Any]] = {}
    for group, span in _groups(b.shape[1], rule.group):
        scales = pick(rule.scales, window.problem, group, window.columns)
        for part, elements in parts.items():
            v = dot(elements[:, span], b[:, span])
            if isinstance(rule, SplitSum) and rule.wide:
                product = term = v.astype(np.float16).astype(np.float32) * scales
            else:
                if rule.shifts is not None:
                    v = shift_down(v, pick(rule.shifts, window.problem, group, window.columns))
                product = v.astype(np.float32) * scales
                term = cast_float(product, store).view(np.float16)
            totals[part] = totals[part] + term if group else term
            for name, values in {"sum": v, "product": product, "term": term, "total": totals[part]}.items():
                observe(f"{part} {name}", values, group)
    return [total.astype(np.float32) for total in totals.values()]


def chain_sum(a: Reals, b: Reals, rule: ChainSum, window: Window, observe: Observer = ignore) -> Floats:
    return _chains({"group": a}, b, rule, window, observe)[0]


def split_sum(a: Reals, b: Reals, rule: SplitSum, window: Window, observe: Observer = ignore) -> Floats:
    whole = a.astype(np.int64)
    high, low = _chains({"high": whole >> 4, "low": (whole & 15) - 8}, b, rule, window, observe)
    total = np.float32(16) * high + low
    if rule.correction is None:
        return total
    weights = np.zeros(len(b))
    for group, span in _groups(b.shape[1], rule.group):
        weights += b[:, span].sum(axis=1) * pick(rule.scales, window.problem, group, window.columns).astype(np.float64)
    return np.asarray(total + (8 * weights + window.take(rule.correction)).astype(np.float32))


def offset_sum(a: Reals, b: Reals, rule: OffsetSum, window: Window, observe: Observer = ignore) -> Floats:
    total = np.zeros((len(a), len(b)), np.float32)
    for group, span in _groups(a.shape[1], OFFSET_GROUP):
        v = dot(a[:, span], b[:, span]).astype(np.float32)
        row_sums = a[:, span].astype(np.int64).sum(axis=1, keepdims=True).astype(np.float32)
        correction = row_sums * pick(rule.offsets, window.problem, group, window.columns)
        difference = v - correction
        term = difference * pick(rule.scales, window.problem, group, window.columns)
        total = total + term
        stages = {"sum": v, "correction": correction, "difference": difference, "term": term, "total": total}
        for name, values in stages.items():
            observe(f"group {name}", values, group)
    return total

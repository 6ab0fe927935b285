"""The family of floating-point matrix units that the probes tell apart."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from quantemu.formats import E2M1, HIF8
from quantemu.jobs import MX_BLOCK, CubeSum, Floats, MatmulJob
from quantemu.reference.accumulators import ACCUMULATORS, cut, scale_values
from quantemu.reference.exact import Reals, exponent_of, round_sum, truncate
from quantemu.reference.operands import read_values
from quantemu.reference.trace import Window, pick

_LARGEST = float(np.finfo(np.float32).max)


class Unit(NamedTuple):
    """The defaults make the `truncating` accumulator."""

    block: str = "32"
    width: str = "24 bits"  # that a block's products keep below the largest; or another accumulator's name
    carries: str = "truncated"
    signs: str = "toward zero"
    alignment: str = "by product"
    bias: str = "first"
    infinities: str = "NaN"
    subnormals: str = "flushed"
    overflow: str = "each term"
    spare_slot: str = "read"


def _align(unit: Unit, values: Reals, exponent: np.ndarray[tuple[int, ...], np.dtype[np.int32]], bits: int) -> Reals:
    last = np.maximum(exponent - (bits - 1), -149)
    if unit.signs == "toward zero":
        return truncate(values, last)
    return np.asarray(np.ldexp(np.floor(np.ldexp(values, -last)), last))


def _normalise(unit: Unit, values: Reals) -> Reals:
    if unit.carries == "truncated":
        return cut(values, values)
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent))


def _add_block(unit: Unit, acc: Reals, a: Reals, b: Reals, scale: Reals) -> Reals:
    """Add the products of a (k, rows, 1) and b (k, 1, columns)."""
    products = a * b
    if unit.width in ACCUMULATORS:
        return ACCUMULATORS[unit.width](acc, products, scale)["acc"]
    exponents = exponent_of(products) if unit.alignment == "by product" else exponent_of(a) + exponent_of(b)
    lead = np.where(products == 0, -200, exponents).max(axis=0)
    term = _normalise(unit, _align(unit, products, lead, int(unit.width.split()[0])).sum(axis=0)) * scale
    if unit.overflow == "each term":
        term = np.where(np.abs(term) > _LARGEST, term * np.inf, term)
    lead = exponent_of(np.maximum(np.abs(acc), np.abs(term)))
    total = _normalise(unit, _align(unit, acc, lead, 24) + _align(unit, term, lead, 24) + 0.0)
    if unit.overflow == "saturates":
        total = np.where(np.isfinite(total), np.clip(total, -_LARGEST, _LARGEST), total)
    return np.asarray(total.astype(np.float32), np.float64)


def play_cube(job: MatmulJob, window: Window, behaviour: Mapping[str, str]) -> Floats:
    """Sum a window by the unit that the behaviour gives for the job's kind of operands."""
    rule = job.sum
    assert isinstance(rule, CubeSum)
    kind = {E2M1: "mxfp4", HIF8: "hif8"}.get(job.a.dtype, "fp8" if rule.a_scales is None else "mx")
    unit = Unit(**{field: behaviour[key] for field in Unit._fields if (key := f"{kind}.{field}") in behaviour})
    a = read_values(job.a, 0, window.rows, job.k).T[:, :, None]
    b = read_values(job.b, 0, window.columns, job.k).T[:, None, :]
    zeros = np.zeros((len(window.rows), len(window.columns)))

    def scale(block: int) -> Reals:
        if rule.a_scales is None or rule.b_scales is None:
            return zeros + 1
        a_bytes = pick(rule.a_scales, 0, window.rows[:, None], *divmod(block, 2))
        return scale_values(a_bytes) * scale_values(pick(rule.b_scales, 0, window.columns[None], *divmod(block, 2)))

    bias = zeros if rule.start is None else zeros + window.take(rule.start)
    acc, length = bias if unit.bias == "first" else zeros, int(unit.block)
    for begin in range(0, job.k, length):
        acc = _add_block(unit, acc, a[begin : begin + length], b[begin : begin + length], scale(begin // MX_BLOCK))
        if unit.subnormals == "flushed":
            acc = np.where(np.abs(acc) < 2.0**-126, np.copysign(0.0, acc), acc)
    if unit.bias == "last":
        acc = round_sum(acc, bias).astype(np.float64)
    if unit.infinities != "NaN":
        acc = np.where(np.isnan(acc) & np.isinf(bias), bias if unit.infinities == "the bias" else -bias, acc)
    if unit.spare_slot == "read" and job.k // MX_BLOCK % 2:
        acc = np.where(np.isnan(scale(job.k // MX_BLOCK)), np.nan, acc)
    return acc.astype(np.float32)

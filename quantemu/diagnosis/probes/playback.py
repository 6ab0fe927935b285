"""The emulator playing a chip whose unmeasured rules differ from its own."""

from collections.abc import Mapping
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case
from quantemu.diagnosis.causes.last_bit import ULP_ERRORS, erring_math
from quantemu.diagnosis.outputs import as_codes
from quantemu.diagnosis.pipeline import Pipeline, before_store
from quantemu.formats import E2M1, HIF8
from quantemu.io.errors import InputError
from quantemu.jobs import (
    MX_BLOCK,
    ConvertJob,
    CubeSum,
    Floats,
    IntegerSum,
    MatmulJob,
    MxQuantize,
    Quantize,
    Requantize,
    RowQuantize,
)
from quantemu.ops.plan import exact_arithmetic
from quantemu.reference.accumulators import ACCUMULATORS, cut, scale_values
from quantemu.reference.activations import ChipMath
from quantemu.reference.casts import requantize, round_to
from quantemu.reference.exact import Reals, exponent_of, round_sum, truncate
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.operands import read_values
from quantemu.reference.run import encode, scale_rows, stepped
from quantemu.reference.steps import apply_steps
from quantemu.reference.sums import dot, sum_products
from quantemu.reference.trace import Window, pick

# By the questions' keys. A question that is left out has the emulator's own answer.
Answers = Mapping[str, str]

# Answers that say how far off, in ULP, each exp or divide of a formula is, in their order.
GELU_ERRORS = {
    "both correctly rounded": (0, 0),
    "exp 1 ULP high": (1, 0),
    "exp 1 ULP low": (-1, 0),
    "divide 1 ULP high": (0, 1),
    "divide 1 ULP low": (0, -1),
}
DIVIDE_ERRORS = {"correctly rounded": (0, 0), "1 ULP high": (1, 0), "1 ULP low": (-1, 0)}
ANY_ERRORS = {str(errors): errors for errors in product(ULP_ERRORS, repeat=2)}

_E4M3_NAN = 0x7F
_E4M3_OVERFLOW = {"NaN above 448": 448, "NaN above 464": 464}
_LARGEST = float(np.finfo(np.float32).max)


class MatrixUnit(NamedTuple):
    """The defaults make the `truncating` accumulator."""

    block: str = "32"
    width: str = "24 bits"  # or "19-bit products", whose sums keep 24; or another accumulator's name
    carries: str = "truncated"
    signs: str = "toward zero"
    alignment: str = "by product"
    bias: str = "first"
    infinities: str = "NaN"
    subnormals: str = "flushed"
    overflow: str = "each term"
    spare_slot: str = "read"


def _align(unit: MatrixUnit, values: Reals, exponent: NDArray[np.int32], bits: int) -> Reals:
    last = np.maximum(exponent - (bits - 1), -149)
    if unit.signs == "toward zero":
        return truncate(values, last)
    return np.asarray(np.ldexp(np.floor(np.ldexp(values, -last)), last))


def _normalise(unit: MatrixUnit, values: Reals, bits: int) -> Reals:
    if unit.carries == "truncated":
        return cut(values, values, bits)
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits))


def _add_block(unit: MatrixUnit, acc: Reals, a: Reals, b: Reals, scale: Reals) -> Reals:
    """Add the products of a (k, rows, 1) and b (k, 1, columns)."""
    products = a * b
    if unit.width in ACCUMULATORS:
        return ACCUMULATORS[unit.width](acc, products, scale)["acc"]
    exponents = exponent_of(products) if unit.alignment == "by product" else exponent_of(a) + exponent_of(b)
    lead = np.where(products == 0, -200, exponents).max(axis=0)
    product_bits = int(unit.width[:2])
    bits = min(product_bits, 24) if unit.width.endswith("bits") else 24
    term = _normalise(unit, _align(unit, products, lead, product_bits).sum(axis=0), bits) * scale
    if unit.overflow == "each term":
        term = np.where(np.abs(term) > _LARGEST, term * np.inf, term)
    lead = exponent_of(np.maximum(np.abs(acc), np.abs(term)))
    total = _normalise(unit, _align(unit, acc, lead, bits) + _align(unit, term, lead, bits) + 0.0, bits)
    if unit.overflow == "saturates":
        total = np.where(np.isfinite(total), np.clip(total, -_LARGEST, _LARGEST), total)
    return np.asarray(total.astype(np.float32), np.float64)


def _float_sums(job: MatmulJob, window: Window, answers: Answers) -> Floats:
    """Sum a window by the unit that the answers give for the job's kind of operands."""
    rule = job.sum
    assert isinstance(rule, CubeSum)
    kind = {E2M1: "mxfp4", HIF8: "hif8"}.get(job.a.dtype, "fp8" if rule.a_scales is None else "mx")
    keys = [(field, f"{kind}.{field}") for field in MatrixUnit._fields]
    if kind == "mxfp4":  # no probe asks for its own width
        keys.append(("width", "mx.width"))
    unit = MatrixUnit(**{field: answers[key] for field, key in keys if key in answers})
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


def _integer_codes(job: MatmulJob, window: Window, answers: Answers) -> NDArray[Any]:
    sums = sum_products(job, window)
    if answers.get("int32.overflow") == "wraps" and isinstance(job.sum, IntegerSum) and job.sum.bias is not None:
        exact = dot(read_values(job.a, 0, window.rows, job.k), read_values(job.b, 0, window.columns, job.k))
        sums = (exact + window.take(job.sum.bias)).astype(np.int32)
    if not job.steps:
        return encode(sums, job.store, window)[0]
    scaled = apply_steps(sums.astype(np.float32), job.steps, window)
    if isinstance(job.store, Requantize):
        offsets, signed = window.take(job.store.offsets), window.take(job.store.signed)
        if answers.get("req8.order") == "offset first":
            # Whole offsets commute with the clamp, so only the rounding moves.
            scaled = np.rint(scaled + offsets) - offsets
        if answers.get("req8.clamp") == "no 9-bit clamp":
            scaled, offsets = np.rint(scaled) + offsets, np.zeros_like(offsets)
        return requantize(scaled, offsets, signed)
    if answers.get("deqf16.rounding") == "once" and job.steps[0].fixpipe:
        scaled = round_to(sums.astype(np.float64) * window.take(job.steps[0].values), np.float16)
    return encode(scaled, job.store, window)[0]


def _mx_codes(values: Floats, store: MxQuantize, answers: Answers) -> list[NDArray[Any]]:
    seen: dict[str, NDArray[Any]] = {}
    codes, scales = quantize_blocks(
        values, MX_BLOCK, store.rule, Quantize(store.dtype), lambda name, of, _: seen.update({name: of})
    )
    limit = _E4M3_OVERFLOW.get(answers.get("fp8_cast.overflow", ""), np.inf)
    codes[np.abs(seen["mx scaled"]) > limit] = _E4M3_NAN
    if answers.get("fp8_cast.nan") == "stays NaN":
        codes[np.isnan(seen["mx scaled"])] = _E4M3_NAN
    return [codes, scales]


def _quantizer_codes(job: ConvertJob, scales: Floats, window: Window, math: ChipMath) -> list[NDArray[Any]]:
    values, store = stepped(job, window, math=math), job.store
    if isinstance(store, RowQuantize):
        (values, scales), store = scale_rows(values, store, window, math=math), store.cast
    return [encode(values, store, window)[0], as_codes(scales).reshape(-1, 1)]


def play(key: str, case: Case, answers: Answers, shape: tuple[int, int]) -> list[NDArray[Any]]:
    """Return the codes of each output of a question's case as a matrix, of at least the leading `shape`."""
    errors = (GELU_ERRORS | DIVIDE_ERRORS | ANY_ERRORS).get(answers.get(key, ""), (0,))
    math, window = erring_math(cycle(errors)), Window(0, np.arange(shape[0]), np.arange(shape[1]))
    with exact_arithmetic():
        pipeline = Pipeline.of(case, divide=math.divide)
        job = pipeline.jobs[0] if len(pipeline.jobs) == 1 and pipeline.row_shape[0] == 1 else None
        if isinstance(job, ConvertJob):
            return _quantizer_codes(job, pipeline.arrays[-1], window._replace(columns=np.arange(job.x.shape[2])), math)
        if not isinstance(job, MatmulJob):
            raise InputError(f"the case of {key} is not the one that `quantemu probe` wrote")
        if isinstance(job.store, MxQuantize):
            sums = before_store(job._replace(steps=()))[0, : shape[0]]
            return _mx_codes(apply_steps(sums, job.steps, window, math=math), job.store, answers)
        if isinstance(job.sum, CubeSum):
            return [encode(apply_steps(_float_sums(job, window, answers), job.steps, window), job.store, window)[0]]
        return [_integer_codes(job, window, answers)]

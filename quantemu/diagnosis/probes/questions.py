"""What is not known of the chips, each with its candidate answers and the inputs that tell them apart."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.diagnosis.probes.inputs import (
    Column,
    Probe,
    Product,
    Terms,
    cube_probe,
    divide_probe,
    gelu_probe,
    integer_probe,
    scale_order_probe,
    sensitive_sums,
)
from quantemu.diagnosis.probes.playback import DIVIDE_ERRORS, GELU_ERRORS
from quantemu.formats import FP16, INT8, INT32, DType


class Question(NamedTuple):
    experiment: int
    key: str
    answers: tuple[str, ...]  # the emulator's own comes first
    build: Callable[[str], Probe]  # takes the SoC
    chips: tuple[Chip, ...] = (ASCEND_950,)
    depends_on: tuple[str, ...] = ()  # later questions whose answers show in this one's outputs too
    may_vary: bool = False  # each element may have its own errors of 1 ULP
    options: Mapping[str, Mapping[str, Any]] = {}  # for each answer that the emulator can give, how to ask for it
    output: int = 0  # the one that holds the probe's cells


_BOTH = (ASCEND_910B, ASCEND_950)
_WIDTH_OPTIONS: dict[str, dict[str, Any]] = {
    **{f"{bits} bits": {"accumulator_bits": bits} for bits in range(24, 15, -1)},
    **{name: {"accumulator": name} for name in ("fp32", "rounded")},
}
_WIDTHS = (*_WIDTH_OPTIONS, "25 bits", "26 bits", "27 bits", "28 bits", "19-bit products")
_CARRIES = ("truncated", "rounded")
_TINY = 2.0**-28  # the smallest product of two normal E5M2 values
_HALF_ULP = 2.0**-24  # of 1


def _run(*products: Product) -> Terms:
    return Terms(dict(enumerate(products)))


def _cube(kind: str, sums: list[Terms], k: int = 64, spare_slot: int = 127) -> Callable[[str], Probe]:
    return lambda soc: cube_probe(kind, sums, k, spare_slot)


def _integers(out: DType, *columns: Column) -> Callable[[str], Probe]:
    return partial(integer_probe, out=out, columns=columns)


def _gelu(*sums: float) -> Callable[[str], Probe]:
    return lambda soc: gelu_probe(np.array(sums, np.float32) if sums else sensitive_sums())


def _unit_questions(kind: str, experiments: tuple[int, ...], later: int) -> Iterator[Question]:
    """Ask how a matrix unit adds. `later` is a position along k that is sure to be in another block than 0."""
    widths = [_run(1, *[2.0**-s] * 16) for s in range(15, 28)]
    # Where the large products cancel, the width shows whatever the block's length and the carries.
    widths += [*(_run(1, -1, 2.0**-s) for s in range(15, 29)), _run(_TINY, 1, -1), Terms({0: 1, later: 2.0**-20})]
    carries = [
        _run(1, 1, 3 * 2.0**-23),
        Terms({0: 1, later: 1, later + 1: 3 * 2.0**-23}),
        _run(1, 1, 1, 1, 3 * 2.0**-22),
        *(_run(1, 1, 3 * 2.0**-s) for s in range(15, 23)),  # for a narrower unit
        Terms({s: 2.0**-s for s in range(19)} | {later: 2.0**-18, later + 1: 3 * 2.0**-23}),  # for narrower products
    ]
    signs = [
        terms
        for one in (1, -1)
        for small in (one * _HALF_ULP, one * _TINY)
        for terms in (
            _run(one, -small),
            _run(one, -one, small),
            Terms({0: one, later: -small}),
            Terms({0: one, later: -one, later + 1: small}),
        )
    ]
    # The small products always add up to 2^-22, but the last two sink one bit lower in each sum.
    alignments = [_run((1.5, 1.5), *(2.0**-s for s in range(23, last + 1)), 2.0**-last) for last in range(23, 28)]
    # Rounded carries could hide what was lost, but not once the large products cancel.
    alignments += [_run((1.5, 1.5), (-1.5, 1.5), 2.0**-s) for s in range(14, 28)]
    # Carries come before signs, since flooring leaves bits for the carry rule to deal with.
    asked = (
        ("width", _WIDTHS, widths),
        ("carries", _CARRIES, carries),
        ("signs", ("toward zero", "toward minus infinity"), signs),
        ("alignment", ("by product", "by operands"), alignments),
    )
    for experiment, (name, answers, sums) in zip(experiments, asked, strict=True):
        question = Question(experiment, f"{kind}.{name}", answers, _cube(kind, sums, 2 * later))
        if answers is _WIDTHS:  # its carries show if blocks are short
            question = question._replace(options=_WIDTH_OPTIONS, depends_on=(f"{kind}.carries",) * (kind != "mx"))
        yield question


def _plain_questions(kind: str) -> Iterator[Question]:
    # One sum for each sort of unit (truncating, rounded, fp32) shows whether position `at` shares a block with 0.
    sums = [
        Terms(products)
        for at in (8, 16, 32, 64)
        for products in (
            {0: 1, 1: -1, at: _TINY},
            {0: 1, 1: _HALF_ULP, at: _HALF_ULP},
            {0: 1, at: _HALF_ULP, at + 1: _HALF_ULP},
        )
    ]
    later = (f"{kind}.width", f"{kind}.carries")
    yield Question(7, f"{kind}.block", ("32", "8", "16", "64"), _cube(kind, sums, 128), depends_on=later)
    yield from _unit_questions(kind, (7, 7, 7, 7), 64)


def _scale_order_question(m: int) -> Question:
    answers = ("premultiplied", "sequential") if m <= 256 else ("sequential", "premultiplied")
    options = {answer: {"scale_order": answer} for answer in answers}
    return Question(11, f"scale_order.m{m}", answers, partial(scale_order_probe, m=m), (ASCEND_910B,), options=options)


# In the order that they are settled: a question's outputs may depend on the answers before it.
# fmt: off
_QUESTIONS = (
    *_unit_questions("mx", (1, 3, 2, 4), 32),
    Question(5, "mx.bias", ("first", "last"), _cube("mx", [Terms({0: _HALF_ULP, 32: _HALF_ULP}, bias=1)])),
    Question(5, "mx.infinities", ("NaN", "the bias", "the product"),
             _cube("mx", [Terms({0: inf}, bias=-inf), Terms({0: -inf}, bias=inf)])),
    Question(6, "mx.subnormals", ("flushed", "kept"), _cube("mx", [Terms({0: 1}, [-127]), Terms({0: 1}, [-126])])),
    Question(6, "mx.overflow", ("each term", "only the sum", "saturates"),
             _cube("mx", [Terms({0: 1}, [128]), Terms({0: -1, 32: 1}, [127, 128])])),
    Question(6, "mx.spare_slot", ("read", "ignored"), _cube("mx", [Terms({0: 1, 64: 1})], 96, spare_slot=255)),
    Question(6, "mxfp4.carries", _CARRIES,
             _cube("mxfp4", [Terms({0: 1, 32: (3, 1), 64: 1}, [0, -s]) for s in range(23, 14, -1)], 128)),
    *_plain_questions("fp8"),
    *_plain_questions("hif8"),
    Question(8, "int32.overflow", ("saturates", "wraps"),
             _integers(INT32, Column(2**31 - 1, product=1), Column(-(2**31), product=-1)), _BOTH),
    Question(9, "deqf16.rounding", ("twice", "once"),
             _integers(FP16, Column(16785409, 2**-14), Column(81413, 0.3)), _BOTH),
    Question(9, "deqf16.overflow", ("saturates", "infinity"), _integers(FP16, Column(70000), Column(-70000)), _BOTH,
             options={"saturates": {"fixpipe_overflow": "saturate"}, "infinity": {"fixpipe_overflow": "inf"}}),
    Question(10, "req8.order", ("round first", "offset first"),
             _integers(INT8, Column(1, 0.5, 1), Column(3, 0.5, 1)), _BOTH),
    Question(10, "req8.clamp", ("9-bit clamp", "no 9-bit clamp"),
             _integers(INT8, Column(600, 0.5, -200), Column(-600, 0.5, 200)), _BOTH),
    *map(_scale_order_question, (16, 128, 256, 512)),
    # GELU is the identity from about 6 on. These sums scale to 456, 480 and 496.
    Question(12, "fp8_cast.overflow", ("saturates", "NaN above 448", "NaN above 464"), _gelu(14.25, 15, 15.5)),
    Question(12, "fp8_cast.nan", ("becomes 0", "stays NaN"), _gelu(np.nan, 8)),
    Question(12, "gelu.last_bit", tuple(GELU_ERRORS), _gelu(), may_vary=True),
    Question(13, "divide.ties", tuple(DIVIDE_ERRORS), divide_probe, _BOTH, may_vary=True),
    Question(13, "divide.scales", tuple(DIVIDE_ERRORS), partial(divide_probe, grouped=True), (ASCEND_910B,),
             may_vary=True, output=1),
)
# fmt: on
QUESTIONS = {question.key: question for question in _QUESTIONS}

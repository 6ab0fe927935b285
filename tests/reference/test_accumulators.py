"""The vectorised accumulators against a model in exact fractions, one output at a time."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_data import ELEMENT_KINDS, SCALE_KINDS, floats
from support.kernel_jobs import label

from quantemu.formats import E2M1, E4M3, E5M2, HIF8, code_values
from quantemu.reference.accumulators import ACCUMULATORS, cube, with_width
from quantemu.reference.exact import round_sum

TWO = Fraction(2)
every_accumulator = pytest.mark.parametrize("name", ACCUMULATORS)


def last_bit(value, width=24):
    """The weight of the last bit of a float32 as large as a fraction that is not zero."""
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < TWO**exponent
    return TWO ** max(exponent - width + 1, -149)


def cut(value, lead, width):
    return math.trunc(value / last_bit(lead, width)) * last_bit(lead, width) if lead else Fraction(0)


def as_float(value, sign):
    return math.copysign(math.inf if abs(value) >= TWO**128 else float(value), -1 if sign < 0 else 1)


def nearest(value):
    return as_float(round(value / last_bit(value)) * last_bit(value), value) if value else 0.0


def model_block(name, acc, products, scale, width):
    if name == "truncating":
        big = max(map(abs, products))
        s = sum(cut(product, big, width) for product in products)
        t = cut(s, s, width) * scale
        if math.isinf(acc) or abs(t) >= TWO**128:
            return acc + as_float(t, t)
        lead = max(abs(Fraction(acc)), abs(t))
        u = cut(Fraction(acc), lead, width) + cut(t, lead, width)
        return as_float(cut(u, u, width) if abs(u) >= TWO**-126 else 0, u)
    s = Fraction(0)
    for product in products:
        s = Fraction(nearest(s + product)) if name == "fp32" else s + product
    return acc if math.isinf(acc) else nearest(Fraction(acc) + s * scale)


def model(name, a, b, a_scales, b_scales, start, width):
    acc = float(start)
    products = [Fraction(x) * Fraction(y) for x, y in zip(a, b, strict=True)]
    for block, begin in enumerate(range(0, len(products), 32)):
        scale = TWO ** (int(a_scales[block]) + int(b_scales[block]) - 254)
        acc = acc if math.isnan(acc) else model_block(name, acc, products[begin : begin + 32], scale, width)
    return acc


def bits(values):
    values = np.asarray(values, np.float32)
    return np.where(np.isnan(values), np.float32(np.nan), values).view(np.uint32).tolist()


@pytest.mark.parametrize(
    ("name", "width"), [*((name, 24) for name in ACCUMULATORS), ("truncating", 16), ("truncating", 21)]
)
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E5M2), (HIF8, HIF8), (E4M3, E2M1)], ids=label)
@pytest.mark.parametrize(
    ("scales", "start_size"), [("equal", 0), ("uneven", 1), ("any line", 0), ("overflow", 1e37), ("underflow", 1e-38)]
)
def test_against_fractions(rng, name, width, dtypes, scales, start_size):
    kinds = [kind for kind_name, kind in ELEMENT_KINDS.items() if kind_name != "special"]
    a, b = (code_values(d)[np.stack([kind(rng, d, (70,)) for kind in kinds])].astype(np.float64) for d in dtypes)
    a_scales, b_scales = (SCALE_KINDS[scales](rng, (1, len(kinds), 2, 2)).reshape(-1, 4) for _ in range(2))
    start = floats(rng, (len(a), len(b)), start_size)
    found = cube(a, b, with_width(ACCUMULATORS[name], width), start, (a_scales, b_scales))
    for i in range(len(a)):
        for j in (i, i - 1, i - 4):
            assert bits(found[i, j]) == bits(model(name, a[i], b[j], a_scales[i], b_scales[j], start[i, j], width))


def one_output(name, a, b, start=0.0, scales=(127, 127)):
    codes = tuple(np.full((1, 2), scale, np.uint8) for scale in scales)
    return cube(np.array([a], float), np.array([b], float), ACCUMULATORS[name], start, codes)[0, 0]


def test_the_three_rules_differ():
    a, b = [4096, 1, 1, 1, 1, 0.5], [4096, 1, 1, 1, 1, 3]
    found = {name: one_output(name, a, b) - 2**24 for name in ACCUMULATORS}
    assert found == {"truncating": 0, "fp32": 2, "rounded": 6}


@pytest.mark.parametrize(("nudge", "expected"), [(1, 2**30 + 128), (0, 2**30), (-1, 2**30)])
def test_rounded_sees_a_bit_74_places_down(nudge, expected):
    assert one_output("rounded", [2**15, 8, nudge * 2**-22], [2**15, 8, 2**-22]) == expected


def test_rounded_keeps_what_a_cancelling_start_leaves():
    assert one_output("rounded", [2**15, 2**-22], [2**15, 2**-22], start=-(2.0**30)) == 2.0**-44


@every_accumulator
@pytest.mark.parametrize(
    ("a", "b", "start", "scales", "expected"),
    [
        ([0, 1], [np.inf, 1], 0, (127, 127), np.nan),
        ([1, -1], [np.inf, np.inf], 0, (127, 127), np.nan),
        ([-2, 1], [np.inf, 1], 5, (0, 0), -np.inf),
        ([1], [np.inf], -np.inf, (127, 127), np.nan),
        ([1], [1], -np.inf, (127, 127), -np.inf),
        ([0], [0], 1, (255, 127), np.nan),
        ([0], [1], 1, (254, 254), 1),
        ([-0.0], [1], -0.0, (127, 127), 0.0),
        ([1], [1], 2.0**127, (254, 127), np.inf),
    ],
)
def test_special_values(name, a, b, start, scales, expected):
    assert bits(one_output(name, a, b, start, scales)) == bits(expected)


def test_only_truncating_flushes_subnormals_and_overflows_a_term():
    assert bits([one_output(name, [-1], [1], scales=(0, 127)) for name in ACCUMULATORS]) == bits(
        [-0.0, -(2.0**-127), -(2.0**-127)]
    )
    assert [one_output(name, [2], [1], -(2.0**127), (254, 127)) for name in ACCUMULATORS] == [
        np.inf,
        2.0**127,
        2.0**127,
    ]


@given(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([0, 1, 23, 24, 25, 52, 53, 77])), min_size=6, max_size=6))
def test_three_terms_are_rounded_once(parts):
    """Terms made of a few far-apart bits meet ties and near-ties all the time."""
    pieces = [multiple * 2.0**-place for multiple, place in parts]
    terms = [pieces[index] + pieces[index + 1] for index in (0, 2, 4)]
    assert round_sum(*np.array(terms)[:, None]) == nearest(sum(map(Fraction, terms)))

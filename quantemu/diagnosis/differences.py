"""How one output differs from its golden: how many elements, how far, and where."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.diagnosis.outputs import Doubles, Mask, Output, differing, ulp_distance
from quantemu.diagnosis.verdicts import Errors, Tolerances, Verdict, judge
from quantemu.formats import DType

# Each bin's label and the largest distance in it. 0 is other bits for the same value, such as -0 for +0.
ULP_BINS = {"0": 0, "1": 1, "2": 2, "3-4": 4, "5-16": 16, "17-256": 256, ">256": 2.0**70, "NaN or Inf": np.inf}


class Element(NamedTuple):
    at: tuple[int, ...]
    golden: float
    golden_bits: str
    dump: float
    dump_bits: str
    ulp: float


class Span(NamedTuple):
    """The indices along one axis at which some element differs."""

    first: int
    last: int
    distinct: int


@dataclass(frozen=True)
class Difference:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    different: Mask = field(repr=False)  # over the compared elements, which lack rows that no expert owns
    ulps: Doubles = field(repr=False)  # one for each differing element, in C order
    other_nans: int  # NaNs in both, with different bits
    histogram: dict[str, int]
    spans: tuple[Span, ...]  # one for each axis; none if nothing differs
    worst: tuple[Element, ...]
    verdicts: dict[str, Verdict]

    @property
    def compared(self) -> int:
        return self.different.size

    @property
    def mismatches(self) -> int:
        return self.ulps.size


def ulp_bins(ulps: Doubles) -> NDArray[np.intp]:
    return np.searchsorted(np.array(list(ULP_BINS.values())), ulps)


def measure(
    golden: Output,
    actual: Output,
    *,
    shape: tuple[int, ...] | None = None,
    third: Output | None = None,
    tolerances: Tolerances | None = None,
    worst: int = 5,
) -> Difference:
    """Compare two outputs. `shape` is that of the whole tensor, if they are only its leading rows."""
    different = differing(golden, actual)
    errors = Errors(golden, actual, different, third, tolerances or Tolerances())
    ulps = ulp_distance(errors.wanted, errors.got)
    counts = np.bincount(ulp_bins(ulps), minlength=len(ULP_BINS))
    return Difference(
        name=golden.name,
        dtype=golden.dtype,
        shape=shape or different.shape,
        different=different,
        ulps=ulps,
        other_nans=int(np.count_nonzero((golden.codes != actual.codes) & ~different)),
        histogram=dict(zip(ULP_BINS, counts.tolist(), strict=True)),
        spans=_spans(different),
        worst=_worst(errors, ulps, worst),
        verdicts=judge(errors),
    )


def _spans(different: Mask) -> tuple[Span, ...]:
    """Return a span for each axis, or none if nothing differs."""
    axes = range(different.ndim)
    hits = (np.flatnonzero(different.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(Span(int(hit[0]), int(hit[-1]), hit.size) for hit in hits if hit.size)


def _worst(errors: Errors, ulps: Doubles, count: int) -> tuple[Element, ...]:
    """Pick the elements that are furthest off, and the earliest of those that tie."""
    count = min(count, ulps.size)
    if not count:
        return ()
    threshold = np.partition(ulps, -count)[-count]
    above = np.flatnonzero(ulps > threshold)
    chosen = [*above[np.argsort(-ulps[above], kind="stable")], *np.flatnonzero(ulps == threshold)[: count - above.size]]
    positions = np.flatnonzero(errors.different)
    elements = []
    for i in chosen:
        index = tuple(int(at) for at in np.unravel_index(positions[i], errors.different.shape))
        wanted, got = errors.wanted[i : i + 1], errors.got[i : i + 1]
        elements.append(
            Element(index, wanted.values().item(), wanted.hex(), got.values().item(), got.hex(), float(ulps[i]))
        )
    return tuple(elements)

"""How one output differs from its golden: how many elements, how far, and where."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.diagnosis.outputs import CodedArray, Mask, differing, pieces, ulp_distance
from quantemu.diagnosis.verdicts import ErrorStats, Tolerances, Verdict, judge
from quantemu.formats import DType

# Each bin's label and the largest distance in it. 0 is other bits for the same value, such as -0 for +0.
ULP_BINS = {"0": 0, "1": 1, "2": 2, "3-4": 4, "5-16": 16, "17-256": 256, ">256": 2.0**70, "NaN or Inf": np.inf}


class Mismatch(NamedTuple):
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
    compared: int  # the leading elements in C order; the rest are in rows that no expert owns
    mismatches: int
    bins: NDArray[np.uint8] = field(repr=False)  # for each element: 0 if equal, else its place in ULP_BINS, from 1
    other_nans: int  # NaNs in both, with different bits
    histogram: dict[str, int]
    spans: tuple[Span, ...]  # one for each axis; none if nothing differs
    worst: tuple[Mismatch, ...]
    verdicts: dict[str, Verdict]

    @property
    def different(self) -> Mask:
        return self.bins > 0


@np.errstate(all="ignore")
def measure(
    golden: CodedArray,
    dump: CodedArray,
    *,
    compared: int | None = None,
    third: CodedArray | None = None,
    tolerances: Tolerances | None = None,
    worst: int = 5,
) -> Difference:
    """Compare two outputs, or only so many of their leading elements. It takes one byte for each, and little more."""
    shape, bins = golden.codes.shape, np.zeros(golden.codes.size, np.uint8)
    golden, dump = golden.flat()[:compared], dump.flat()[:compared]
    compared, histogram, other_nans = golden.codes.size, np.zeros(len(ULP_BINS), np.int64), 0
    stats = ErrorStats(golden.dtype, compared, tolerances or Tolerances())
    if third is not None:
        stats.third, third = ErrorStats(golden.dtype, compared, stats.tolerances), third.flat()[:compared]
    worst_at, worst_ulps = np.zeros(0, np.int64), np.zeros(0)
    is_same = third is None and dump.unrounded is None and golden.has_bits_of(dump)
    for piece in () if is_same else pieces(compared):
        ours, theirs = golden[piece], dump[piece]
        different = differing(ours, theirs)
        other_nans += int(np.count_nonzero((ours.codes != theirs.codes) & ~different))
        stats.add(ours, theirs, different)
        if third is not None and stats.third:
            stats.third.add(ours, third[piece], differing(ours, third[piece]))
        at, ulps = piece.start + np.flatnonzero(different), ulp_distance(ours[different], theirs[different])
        places = np.searchsorted(list(ULP_BINS.values()), ulps)
        bins[at] = places + 1
        histogram += np.bincount(places, minlength=len(ULP_BINS))
        # The furthest off, and the earliest of those that tie.
        further = ulps > (worst_ulps.min(initial=np.inf) if len(worst_at) == worst else -1)
        worst_at, worst_ulps = np.append(worst_at, at[further]), np.append(worst_ulps, ulps[further])
        order = np.argsort(-worst_ulps, kind="stable")[:worst]
        worst_at, worst_ulps = worst_at[order], worst_ulps[order]

    def mismatch(at: int, ulps: float) -> Mismatch:
        index, wanted, got = tuple(map(int, np.unravel_index(at, shape))), golden[at : at + 1], dump[at : at + 1]
        return Mismatch(index, wanted.values().item(), wanted.hex(), got.values().item(), got.hex(), ulps)

    return Difference(
        name=golden.name,
        dtype=golden.dtype,
        shape=shape,
        compared=compared,
        mismatches=int(histogram.sum()),
        bins=bins.reshape(shape),
        other_nans=other_nans,
        histogram=dict(zip(ULP_BINS, histogram.tolist(), strict=True)),
        spans=_spans(bins.reshape(shape)) if histogram.any() else (),
        worst=tuple(map(mismatch, worst_at.tolist(), worst_ulps.tolist())),
        verdicts=judge(stats),
    )


def _spans(bins: NDArray[np.uint8]) -> tuple[Span, ...]:
    axes = range(bins.ndim)
    hits = (np.flatnonzero(bins.max(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(Span(int(hit[0]), int(hit[-1]), hit.size) for hit in hits)

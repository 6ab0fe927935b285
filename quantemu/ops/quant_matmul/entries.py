"""The four calls, and which rows each of them reaches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.formats import E5M2, INT4, DType


class Offer(NamedTuple):
    """The row numbers that a call takes for one chip and weight format, less those matrix dtypes."""

    rows: tuple[int, ...] = ()
    without: tuple[DType, ...] = ()


@dataclass(frozen=True, eq=False)
class Entry:
    """A way in to the operator."""

    name: str
    nd: Mapping[Chip, Offer] = field(repr=False)
    nz: Mapping[Chip, Offer] = field(repr=False)
    # The NumPy API's reading: any ND layout will do, INT4 needs no carrier, and yOffset excludes the A8W4 correction.
    logical: bool = False

    def offer(self, chip: Chip, nz: bool) -> Offer:
        return (self.nz if nz else self.nd).get(chip, Offer())


def _to(last: int, first: int = 1) -> tuple[int, ...]:
    return tuple(range(first, last + 1))


V5 = Entry(
    "aclnnQuantMatmulV5",
    nd={ASCEND_910B: Offer(_to(11)), ASCEND_950: Offer(_to(9) + _to(17, first=12))},
    nz={ASCEND_910B: Offer(_to(6), (INT4,))},
)
WEIGHT_NZ = Entry(
    "aclnnQuantMatmulWeightNz",
    nd={},
    nz={ASCEND_910B: Offer((*_to(7), 10)), ASCEND_950: Offer(_to(6) + _to(17, first=12), (INT4, E5M2))},
)
V4 = Entry(
    "aclnnQuantMatmulV4",
    nd={ASCEND_910B: Offer(_to(7)), ASCEND_950: Offer((*_to(7), 12, 13, 15))},
    nz={ASCEND_910B: Offer(_to(7)), ASCEND_950: Offer((*_to(6), 12, 13, 15), (INT4, E5M2))},
)
V3 = Entry(
    "aclnnQuantMatmulV3",
    nd={ASCEND_910B: Offer((*_to(4), 7)), ASCEND_950: Offer((*_to(4), 7, 12))},
    nz={ASCEND_910B: Offer((*_to(4), 7)), ASCEND_950: Offer((*_to(4), 12), (INT4, E5M2))},
)
ENTRIES = (V5, WEIGHT_NZ, V4, V3)
# Checks are remembered by an entry's identity, so there is one of each.
LOGICAL_ND = replace(V5, logical=True)
LOGICAL_NZ = replace(WEIGHT_NZ, logical=True)

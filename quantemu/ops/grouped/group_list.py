"""Reading a group list."""

from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError

MOST_EXPERTS = 1024
ENDS, COUNTS, PAIRS = 0, 1, 2  # the values of groupListType


class Groups(NamedTuple):
    """Runs of rows, from row 0 on, and the expert of each. They become a job's problems."""

    experts: list[int] | range
    ends: NDArray[np.int64]

    def take(self, stacked: NDArray[Any]) -> NDArray[Any]:
        """Return each group's entry of an array whose first axis is the expert."""
        experts = self.experts
        return stacked[experts.start : experts.stop] if isinstance(experts, range) else stacked[experts]


def row_ends(entries: list[int], lists_counts: bool, m: float, name: str = "groupList") -> list[int]:
    """Return where each expert's rows end, from their counts or from the ends themselves."""
    ends = list(accumulate(entries)) if lists_counts else entries
    previous = 0
    for expert, end in enumerate(ends):
        if not previous <= end <= m:
            seen = f"got {name}[{expert}] = {entries[expert]}"
            if end > m:
                total = f", which makes {end} rows in all" if lists_counts else ""
                raise AclnnError(f"{name} must not pass the M = {m} rows of x, {seen}{total}")
            if entries[expert] < 0:
                raise AclnnError(f"{name} must not be negative, {seen}")
            raise AclnnError(f"{name} must not fall, since it holds ends and not row counts, {seen} after {previous}")
        previous = end
    return ends


def read_groups(group_list: NDArray[np.int64], list_type: int, m: int, name: str = "groupList") -> Groups | None:
    """Return the groups that have rows, or None if none has, so that work follows them and not all the experts."""
    entries = group_list.tolist()
    if list_type == PAIRS:
        lines = list(takewhile(lambda line: line[1], entries))  # the chip stops at the first count of 0
        for at, (expert, _) in enumerate(lines):
            if not 0 <= expert < len(entries):
                raise AclnnError(f"{name} must name experts 0 to {len(entries) - 1}, got {lines[at]} in line {at}")
        ends = row_ends([count for _, count in lines], True, m, name)
        return Groups([expert for expert, _ in lines], np.array(ends, np.int64)) if lines else None
    ends = row_ends(entries, list_type == COUNTS, m, name)
    busy = [expert for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)) if start < end]
    if not busy:
        return None
    span = range(busy[0], busy[-1] + 1)
    # A few empty groups cost less than copying the others' scales.
    experts = span if len(span) <= 2 * len(busy) else busy
    return Groups(experts, np.array([ends[expert] for expert in experts], np.int64))

"""Reading a groupList."""

from itertools import accumulate

from quantemu.errors import AclnnError

MOST_EXPERTS = 1024


def row_ends(entries: list[int], lists_counts: bool, m: int) -> list[int]:
    """Return where each expert's rows end, from their counts or from the ends themselves."""
    ends = list(accumulate(entries)) if lists_counts else entries
    previous = 0
    for expert, end in enumerate(ends):
        if not previous <= end <= m:
            seen = f"got groupList[{expert}] = {entries[expert]}"
            if end > m:
                total = f", which makes {end} rows in all" if lists_counts else ""
                raise AclnnError(f"groupList must not pass the M = {m} rows of x, {seen}{total}")
            if entries[expert] < 0:
                raise AclnnError(f"groupList must not be negative, {seen}")
            raise AclnnError(
                f"groupList must not fall when groupListType is 0, {seen} after {previous}; "
                "row counts need groupListType 1"
            )
        previous = end
    return ends

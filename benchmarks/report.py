"""Turn timings into the table of ratios, and hold the ratios to a saved baseline."""

import json
from itertools import groupby
from typing import NamedTuple

from rich import box
from rich.table import Table

from .rows import SECTIONS, Row

BASELINE_VERSION = 1


class Timing(NamedTuple):
    name: str
    label: str  # the library and layout
    seconds: float  # of the fastest round
    operations: int
    peak: str | None

    @property
    def rate(self):
        return self.operations / self.seconds


class Result(NamedTuple):
    section: str
    row: Row
    ours: Timing
    peer: Timing

    @property
    def ratio(self):
        return self.ours.rate / self.peer.rate


def results(timings):
    """Return a result for each row of which both sides were timed."""
    best = {timing.name: timing for timing in sorted(timings, key=lambda timing: timing.rate)}
    return [
        Result(section, row, best[row.ours.name], best[row.peer.name])
        for section, rows in SECTIONS.items()
        for row in rows
        if row.ours.name in best and row.peer.name in best
    ]


def _digits(value):
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _times(ratio):
    return "" if ratio is None else f"1/{1 / ratio:.0f}" if ratio < 0.1 else f"{ratio:.2f}"


def verdict(result, has_amx):
    row = result.row
    if has_amx and row.peer_may_use_amx:
        return "AMX: not binding"
    if row.must and result.ratio < row.must:
        return "MISSED"
    return "aim met" if row.aim and result.ratio >= row.aim else "met" if row.must else ""


def cells(result, peaks, has_amx, with_targets):
    """Return a row's cells by heading. `peaks` holds the CPU's operations per second by kind."""
    _, row, ours, peer = result
    found = {"Work": row.title, "Ours": ours.label, "ms": _digits(ours.seconds * 1e3)}
    found |= {"Peer": peer.label if row.peer.is_peer else row.peer.name, "Ratio": _times(result.ratio)}
    if with_targets:
        share = f"{ours.rate / peaks[ours.peak]:.0%} {ours.peak}" if ours.peak in peaks else ""
        found |= {"Gop/s": _digits(ours.rate / 1e9), "Of peak": share, "Must": _times(row.must), "Aim": _times(row.aim)}
        found["Verdict"] = verdict(result, has_amx)
    return found


def _markdown(heading, rows):
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row.values())
    return [f"### {heading}", table]


def tables(found, peaks, has_amx, with_targets):
    """Return a Markdown heading and table for each section."""
    parts = [""]
    for section, members in groupby(found, lambda result: result.section):
        parts += _markdown(section, [cells(result, peaks, has_amx, with_targets) for result in members])
    return parts


def memory_table(extra_bytes):
    rows = [{"Work": name, "MB": f"{max(size, 0) / 2**20:.1f}"} for name, size in extra_bytes.items()]
    return _markdown("Memory beyond inputs and outputs", rows)


def read_baseline(path):
    saved = json.loads(path.read_bytes())
    if not isinstance(saved, dict) or saved.get("version") != BASELINE_VERSION:
        raise ValueError(f"it is not a baseline of version {BASELINE_VERSION}")
    ratios = saved.get("ratios")
    if not isinstance(ratios, dict) or not all(isinstance(each, int | float) and each > 0 for each in ratios.values()):
        raise ValueError(f'its "ratios" must map titles to positive numbers, not {ratios!r}')
    return saved


def write_baseline(path, found, machine):
    ratios = {result.row.title: result.ratio for result in found}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": BASELINE_VERSION, "machine": machine, "ratios": ratios}, indent=2) + "\n")


def regressions(found, baseline, tolerance):
    """Describe each ratio that has fallen by more than a share `tolerance`. Comparing nothing is a failure too."""
    saved = baseline["ratios"]
    shared = {result.row.title: result.ratio for result in found if result.row.title in saved}
    if not shared:
        return ["no ratio in the baseline was measured"]
    return [
        f"{title} fell from {saved[title]:.3g} to {ratio:.3g}"
        for title, ratio in shared.items()
        if ratio < saved[title] * (1 - tolerance)
    ]

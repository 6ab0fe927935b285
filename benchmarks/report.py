"""Turn timings into the table of ratios, and hold the ratios to a saved baseline."""

import json
from typing import NamedTuple

from rich import box
from rich.table import Table

from .targets import TARGETS, Target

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
    target: Target
    ours: Timing
    peer: Timing

    @property
    def ratio(self):
        return self.ours.rate / self.peer.rate


def results(timings):
    """Return a result for each target of which both sides were timed."""
    best = {timing.name: timing for timing in sorted(timings, key=lambda timing: timing.rate)}
    return [Result(each, best[each.ours], best[each.peer]) for each in TARGETS if {each.ours, each.peer} <= set(best)]


def _times(ratio):
    return "" if ratio is None else f"1/{1 / ratio:.0f}" if ratio < 0.1 else f"{ratio:.2f}"


def verdict(result, has_amx):
    target = result.target
    if has_amx and target.peer_may_use_amx:
        return "AMX: not binding"
    if target.must and result.ratio < target.must:
        return "MISSED"
    return "aim met" if target.aim and result.ratio >= target.aim else "met" if target.must else ""


def ratio_table(found, peaks, has_amx):
    """`peaks` holds the CPU's operations per second by kind."""
    headings = ["Work", "Layout", "ms", "Gop/s", "Of peak", "Peer", "Gop/s", "Ratio", "Must", "Aim", "Verdict"]
    table = Table(*headings, box=box.MARKDOWN)
    for result in found:
        target, ours, peer = result
        share = f"{ours.rate / peaks[ours.peak]:.0%} {ours.peak}" if ours.peak else ""
        table.add_row(
            *(target.title, ours.label, f"{ours.seconds * 1e3:.3g}", f"{ours.rate / 1e9:.4g}", share),
            *(peer.label, f"{peer.rate / 1e9:.4g}", *map(_times, (result.ratio, target.must, target.aim))),
            verdict(result, has_amx),
        )
    return table


def read_baseline(path):
    saved = json.loads(path.read_bytes())
    if not isinstance(saved, dict) or saved.get("version") != BASELINE_VERSION:
        raise ValueError(f"it is not a baseline of version {BASELINE_VERSION}")
    ratios = saved.get("ratios")
    if not isinstance(ratios, dict) or not all(isinstance(each, int | float) and each > 0 for each in ratios.values()):
        raise ValueError(f'its "ratios" must map titles to positive numbers, not {ratios!r}')
    return saved


def write_baseline(path, found, machine):
    ratios = {result.target.title: result.ratio for result in found}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": BASELINE_VERSION, "machine": machine, "ratios": ratios}, indent=2) + "\n")


def regressions(found, baseline, tolerance):
    """Describe each ratio that has fallen by more than a share `tolerance`. Comparing nothing is a failure too."""
    saved = baseline["ratios"]
    shared = {result.target.title: result.ratio for result in found if result.target.title in saved}
    if not shared:
        return ["no ratio in the baseline was measured"]
    return [
        f"{title} fell from {saved[title]:.3g} to {ratio:.3g}"
        for title, ratio in shared.items()
        if ratio < saved[title] * (1 - tolerance)
    ]

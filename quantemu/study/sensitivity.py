"""Which layers to keep in float: each group's own effect on KL, and what keeping the worst of them gains."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from quantemu.study.discovery import group_of
from quantemu.study.execution import JobQueue
from quantemu.study.records import KeptPoint, LayerGroup, Row, Sensitivity
from quantemu.study.summary import mean_kl, total_weights
from quantemu.study.work import StudyJob


def measure_sensitivity(
    row: Row,
    jobs: Sequence[StudyJob],
    queue: JobQueue,
    keep: float,
    stored_name: Callable[[str], str],
    head: str | None,
) -> Sensitivity:
    """Rank a row's groups on its first job's windows, and then try keeping ever more of them on the whole text.

    A group is measured alone in the float model. Taking it out of the quantized model instead would change the
    roundings in every later layer, and their noise would drown its effect.
    """
    members: dict[str, list[str]] = {}
    shares: dict[str, float] = {}
    total = total_weights(row.layers)
    for layer in row.layers:
        if layer.emulated:
            members.setdefault(name := group_of(layer.name), []).append(layer.name)
            shares[name] = shares.get(name, 0) + layer.k * layer.n / total

    def changed(job: StudyJob, **changes: tuple[str, ...]) -> StudyJob:
        return replace(job, settings=replace(job.settings, **changes), measures=None)  # type: ignore[arg-type]

    alone = queue.run([[changed(jobs[0], include=tuple(names))] for names in members.values()], "Ranking")
    groups = [
        LayerGroup(name=name, layers=names, share=shares[name], kl=mean_kl(result.windows))
        for (name, names), (result,) in zip(members.items(), alone, strict=True)
    ]
    groups.sort(key=lambda group: -math.inf if math.isnan(group.kl.value) else -group.kl.value)

    kept = [0.0, *accumulate(group.share for group in groups)]
    chosen = max(count for count in range(len(groups)) if kept[count] <= keep or count <= 1)
    counts = sorted({chosen, *(1 << power for power in range((len(groups) - 1).bit_length()))} - {0})
    names = {count: tuple(name for group in groups[:count] for name in group.layers) for count in (0, *counts)}
    trials = [[changed(job, skip=job.settings.skip + names[count]) for job in jobs] for count in counts]
    windows = [[window for result in results for window in result.windows] for results in queue.run(trials, "Keeping")]
    curve = [
        KeptPoint(groups=count, share=kept[count], kl=mean_kl(scores))
        for count, scores in zip((0, *counts), (row.windows, *windows), strict=True)
    ]
    in_float = [layer.name for layer in row.layers if layer.status in ("skipped", "router")] + [head] * bool(head)
    # A router that is no linear layer is listed by its weight.
    exclude = [stored_name(name.removesuffix(".weight")) for name in (*names[chosen], *in_float) if name]
    return Sensitivity(groups=groups, curve=curve, chosen=chosen, exclude=exclude)

"""Trying candidates against a dump: on a sample of rows first, then whole."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from quantemu.diagnosis.causes.candidate import LAST_BIT, Candidate, Cause
from quantemu.diagnosis.outputs import Output, differing
from quantemu.reference.trace import Indices

_SAMPLE_ROWS = 16
_WHOLE_RUNS = 3  # for each cause that fits the sample, and for all that fit part of it
_MOST_COMBINED = 3


class Score(NamedTuple):
    explained: int
    unexplained: int
    contradicted: int
    changed: int  # elements on which the candidate differs from the golden

    @property
    def wrong(self) -> int:
        return self.unexplained + self.contradicted

    @property
    def covers(self) -> bool:
        """Whether it gives nearly all mismatches, as a fault in one tile does, whatever it does to the rest."""
        return self.explained >= 9 * self.unexplained

    @property
    def promising(self) -> bool:
        return self.explained > 0 and (self.explained >= self.contradicted or self.covers)

    @property
    def partial(self) -> bool:
        """Whether the agreement is more than chance: it covers the mismatches, or most of its changes are there."""
        return (self.explained >= 16 and self.covers) or (
            self.explained >= 3 and 4 * self.explained >= 3 * self.changed
        )


class Target:
    """The golden and the dump on some rows, or everywhere."""

    def __init__(self, golden: Sequence[Output], dump: Sequence[Output], rows: Indices | None = None) -> None:
        self.rows = rows
        self.golden, self.dump = ([o if rows is None else o[:, rows] for o in outputs] for outputs in (golden, dump))
        self.different = [differing(*pair) for pair in zip(self.golden, self.dump, strict=True)]
        self.mismatches = sum(int(np.count_nonzero(mask)) for mask in self.different)

    def score(self, candidate: Candidate) -> Score:
        unexplained = wrong = changed = 0
        parts = zip(candidate.predict(self.rows), self.golden, self.dump, self.different, strict=True)
        for predicted, golden, dump, different in parts:
            misses = differing(predicted, dump)
            wrong += int(np.count_nonzero(misses))
            unexplained += int(np.count_nonzero(misses & different))
            changed += int(np.count_nonzero(differing(predicted, golden)))
        return Score(self.mismatches - unexplained, unexplained, wrong - unexplained, changed)

    def sample(self) -> "Target":
        """Return a few of the rows that have mismatches, of outputs shaped (problems, m, n)."""
        (different,) = self.different
        count = max(_SAMPLE_ROWS // len(different), 2)
        if different.shape[1] <= count:
            return self
        in_row = np.count_nonzero(different, axis=(0, 2))
        bad = np.flatnonzero(in_row)
        rows = bad[np.linspace(0, len(bad) - 1, count).astype(int)]
        rows[count // 2] = in_row.argmax()  # one ruined row must not hide among many that are a last bit off
        return Target(self.golden, self.dump, np.unique(rows))


Trial = tuple[Candidate, Score]
Extend = Callable[[Candidate], Iterable[Candidate]]


def _most_explained(trial: Trial) -> tuple[int, int]:
    return trial[1].unexplained, trial[1].contradicted


def _join(first: Candidate, more: Candidate) -> Candidate:
    """`more` was built on the model of `first`."""
    return more._replace(
        names=first.names + more.names,
        detail=f"{first.detail}; and {more.detail}",
        possible_on_chip=first.possible_on_chip and more.possible_on_chip,
    )


def _combinations(trials: Sequence[Trial], sample: Target, extend: Extend) -> list[Trial]:
    """Add to each of the best candidates whichever further cause helps most, for as long as one does."""
    helpful = [t for t in trials if t[0].model and not t[0].model.part_depth and t[1].wrong < 0.95 * sample.mismatches]
    combined = []
    for best in sorted(helpful, key=lambda trial: trial[1].wrong)[:2]:
        while best[1].wrong and best[0].model and len(best[0].names) < _MOST_COMBINED:
            first = best[0]
            joined = (_join(first, more) for more in extend(first) if more.names[0] not in first.names)
            better = min(((each, sample.score(each)) for each in joined), key=lambda t: t[1].wrong, default=best)
            if better[1].wrong > 0.75 * best[1].wrong:
                break
            combined.append(best := better)
            if not better[1].wrong:
                return combined
    return combined


def search(
    candidates: Iterable[Candidate], whole: Target, sample: Target, extend: Extend
) -> tuple[tuple[Cause, ...], tuple[str, ...]]:
    """Return the causes that reproduce the dump, or failing that part of it, and the names of all that were tried."""
    trials = [(candidate, sample.score(candidate)) for candidate in candidates]
    tried = tuple(dict.fromkeys(candidate.names[0] for candidate, _ in trials))
    scores: dict[str, Trial] = {}

    def run_whole(chosen: Iterable[Trial]) -> list[Trial]:
        runs: Counter[frozenset[str]] = Counter()
        for candidate, score in chosen:
            names = frozenset(candidate.names)
            if candidate.detail not in scores and runs[names] < _WHOLE_RUNS:
                runs[names] += 1
                scores[candidate.detail] = candidate, score if sample is whole else whole.score(candidate)
        return [trial for trial in scores.values() if not trial[1].wrong]

    found = run_whole(trial for trial in trials if not trial[1].wrong)
    if not found:
        trials += _combinations(trials, sample, extend)
        promising = sorted((t for t in trials if t[1].promising and not t[0].fitted), key=_most_explained)
        found = run_whole(promising[:_WHOLE_RUNS] + [t for t in promising if t[0].names == (LAST_BIT,)])
    if any(not candidate.fitted for candidate, _ in found):
        found = [trial for trial in found if not trial[0].fitted]
    if not found:
        best: dict[frozenset[str], Trial] = {}
        for candidate, score in sorted(scores.values(), key=_most_explained):
            if (score.partial or (candidate.names == (LAST_BIT,) and score.explained)) and not candidate.fitted:
                best.setdefault(frozenset(candidate.names), (candidate, score))
        found = list(best.values())
    total = sum(mask.size for mask in whole.different)
    causes = tuple(
        Cause(" + ".join(c.names), c.detail, not s.wrong, 1 - s.wrong / total, *s[:3], c.possible_on_chip)
        for c, s in found
    )
    return causes, tried

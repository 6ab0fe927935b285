"""Trying hypotheses against a dump: on a sample of rows first, then whole."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantemu.diagnosis.outputs import CodedArray, differing, pieces
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.reference.trace import Indices

LAST_BIT = "1-ULP exp or divide"

_SAMPLE_ROWS = 16
_WHOLE_RUNS = 3  # for each cause that fits the sample, and for all that fit part of it
_MOST_COMBINED = 3

Outputs = dict[str, CodedArray]


class Cause(NamedTuple):
    """A hypothesis that gives the dump's bits: all of them if `complete`."""

    name: str  # a combination's names are joined by " + "
    detail: str
    complete: bool
    match_rate: float  # the share of all compared elements on which it agrees with the dump
    explained: int  # mismatches for which it gives the dump's bits
    unexplained: int  # the other mismatches
    contradicted: int  # elements that it would change, though the dump equals the golden there
    possible_on_chip: bool  # a correct chip might show it


class Candidate(NamedTuple):
    names: tuple[str, ...]  # several for a combination
    detail: str
    predict: Callable[["RowSample"], Outputs]  # in the form of `RowSample.view`
    pipeline: Pipeline | None = None  # if other causes can be added to it
    possible_on_chip: bool = False  # because our rule is inferred, or the chip promises less than we give
    fitted: bool = False  # it was fitted to the dump, so that matching a part of it says little


def candidate(name: str, detail: str, pipeline: Pipeline, *, possible_on_chip: bool = False) -> Candidate:
    return Candidate((name,), detail, lambda sample: sample.run(pipeline), pipeline, possible_on_chip)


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
        return self.explained > 0 and (2 * self.explained >= self.changed or self.covers)

    @property
    def partial(self) -> bool:
        """Whether the agreement is more than chance: it covers the mismatches, or most of its changes are there."""
        return (self.explained >= 16 and self.covers) or (
            self.explained >= 3 and 4 * self.explained >= 3 * self.changed
        )


class RowSample:
    """The golden and the dump on some rows of a pipeline, or on all."""

    def __init__(
        self,
        golden: Iterable[CodedArray],
        dump: Iterable[CodedArray],
        sizes: Mapping[str, int],  # how many leading elements of each output are compared
        row_shape: tuple[int, int],
        rows: Indices | None = None,
    ) -> None:
        self.sizes, self.row_shape, self.rows = sizes, row_shape, rows
        self.golden, self.dump = self.view(golden), self.view(dump)
        self.different = {name: self._differing(name) for name in sizes}
        self.mismatches = sum(int(np.count_nonzero(mask)) for mask in self.different.values())

    def _differing(self, name: str) -> np.ndarray:
        golden, dump = self.golden[name].flat(), self.dump[name].flat()
        different = np.empty(golden.codes.size, np.bool_)
        for piece in pieces(different.size):
            different[piece] = differing(golden[piece], dump[piece])
        return different

    def _has_rows(self, name: str) -> bool:
        return self.sizes[name] % (self.row_shape[0] * self.row_shape[1]) == 0

    def view(self, outputs: Iterable[CodedArray]) -> Outputs:
        """Return the sample's part of whole outputs, as (matrices, rows, columns). One without rows is kept whole."""
        viewed = {each.name: each.flat()[: self.sizes[each.name]] for each in outputs if each.name in self.sizes}
        for name in filter(self._has_rows, viewed):
            viewed[name] = viewed[name].reshape(*self.row_shape, -1)[:, slice(None) if self.rows is None else self.rows]
        return viewed

    def run(self, pipeline: Pipeline) -> Outputs:
        pipeline.run(self.rows)
        return self.view(pipeline.outputs())

    def score(self, trial: Candidate) -> Score:
        unexplained = wrong = changed = 0
        for name, output in trial.predict(self).items():
            predicted, golden, dump = output.flat(), self.golden[name].flat(), self.dump[name].flat()
            for piece in pieces(predicted.codes.size):
                misses = differing(predicted[piece], dump[piece])
                wrong += int(np.count_nonzero(misses))
                unexplained += int(np.count_nonzero(misses & self.different[name][piece]))
                changed += int(np.count_nonzero(differing(predicted[piece], golden[piece])))
        return Score(self.mismatches - unexplained, unexplained, wrong - unexplained, changed)

    def few_rows(self) -> "RowSample":
        """Return a few of the rows that have mismatches, from the sample of all rows."""
        count, in_row = max(_SAMPLE_ROWS // self.row_shape[0], 2), np.zeros(self.row_shape[1], np.int64)
        for name in filter(self._has_rows, self.sizes):
            in_row += self.different[name].reshape(*self.row_shape, -1).sum(axis=(0, 2))
        bad = np.flatnonzero(in_row)
        if len(in_row) <= count or not bad.size:
            return self
        rows = bad[np.linspace(0, len(bad) - 1, count).astype(int)]
        rows[count // 2] = in_row.argmax()  # one ruined row must not hide among many that are a last bit off
        return RowSample(self.golden.values(), self.dump.values(), self.sizes, self.row_shape, np.unique(rows))


Trial = tuple[Candidate, Score]
Extend = Callable[[Pipeline], Iterable[Candidate]]


def _most_explained(trial: Trial) -> tuple[int, int]:
    return trial[1].unexplained, trial[1].contradicted


def _join(first: Candidate, more: Candidate) -> Candidate:
    """`more` was built on the pipeline of `first`."""
    return more._replace(
        names=first.names + more.names,
        detail=f"{first.detail}; and {more.detail}",
        possible_on_chip=first.possible_on_chip and more.possible_on_chip,
    )


def _combinations(trials: Sequence[Trial], sample: RowSample, extend: Extend) -> list[Trial]:
    """Add to each of the best candidates whichever further cause helps most, for as long as one does."""
    helpful = [trial for trial in trials if trial[0].pipeline and trial[1].wrong < 0.95 * sample.mismatches]
    combined = []
    for best in sorted(helpful, key=lambda trial: trial[1].wrong)[:2]:
        while best[1].wrong and best[0].pipeline and len(best[0].names) < _MOST_COMBINED:
            first = best[0]
            joined = (_join(first, more) for more in extend(best[0].pipeline) if more.names[0] not in first.names)
            better = min(((each, sample.score(each)) for each in joined), key=lambda t: t[1].wrong, default=best)
            if better[1].wrong > 0.75 * best[1].wrong:
                break
            combined.append(best := better)
            if not better[1].wrong:
                return combined
    return combined


def search(
    candidates: Iterable[Candidate], whole: RowSample, extend: Extend
) -> tuple[tuple[Cause, ...], tuple[str, ...]]:
    """Return the causes that reproduce the dump, or failing that part of it, and the names of all that were tried."""
    sample = whole.few_rows()
    trials = [(each, sample.score(each)) for each in candidates]
    tried = tuple(dict.fromkeys(each.names[0] for each, _ in trials))
    scores: dict[str, Trial] = {}

    def run_whole(chosen: Iterable[Trial]) -> list[Trial]:
        runs: Counter[frozenset[str]] = Counter()
        for each, score in chosen:
            names = frozenset(each.names)
            if each.detail not in scores and runs[names] < _WHOLE_RUNS:
                runs[names] += 1
                scores[each.detail] = each, score if sample is whole else whole.score(each)
        return [trial for trial in scores.values() if not trial[1].wrong]

    found = run_whole(trial for trial in trials if not trial[1].wrong)
    if not found:
        trials += _combinations(trials, sample, extend)
        promising = sorted((t for t in trials if t[1].promising and not t[0].fitted), key=_most_explained)
        found = run_whole(promising[:_WHOLE_RUNS] + [t for t in promising if t[0].names == (LAST_BIT,)])
    if any(not each.fitted for each, _ in found):
        found = [trial for trial in found if not trial[0].fitted]
    if not found:
        best: dict[frozenset[str], Trial] = {}
        for each, score in sorted(scores.values(), key=_most_explained):
            if (score.partial or (each.names == (LAST_BIT,) and score.explained)) and not each.fitted:
                best.setdefault(frozenset(each.names), (each, score))
        found = list(best.values())
    total = sum(whole.sizes.values())
    causes = tuple(
        Cause(" + ".join(c.names), c.detail, not s.wrong, 1 - s.wrong / total, *s[:3], c.possible_on_chip)
        for c, s in found
    )
    return causes, tried

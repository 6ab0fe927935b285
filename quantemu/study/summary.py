"""From the sums that jobs return to the figures that a report shows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantemu.study.errors import StudyError
from quantemu.study.records import Estimate, JobResult, Layer, Row, Tally, WindowScore
from quantemu.study.statistics import mean_per_token, perplexity, perplexity_change, proportion


class Difference(NamedTuple):
    """One row against another."""

    perplexity_change: Estimate
    kl: Estimate
    top1_agreement: Estimate


def with_figures(layers: Iterable[Layer], tallies: Mapping[str, Tally]) -> list[Layer]:
    """Fill in each emulated layer's figures. One without a tally never ran, and so was not emulated."""
    return [_with_figures(layer, tallies.get(layer.name)) if layer.emulated else layer for layer in layers]


def _with_figures(layer: Layer, tally: Tally | None) -> Layer:
    if tally is None:
        return Layer(name=layer.name, k=layer.k, n=layer.n, status="not called")
    with np.errstate(divide="ignore", invalid="ignore"):
        sqnr = float(10 * np.log10(np.divide(tally.signal, tally.noise))) if tally.noise != 0 else math.inf
    figures = {
        "sqnr_db": sqnr,
        "input_saturation": tally.saturated / tally.inputs,
        "input_underflow": tally.underflowed / tally.inputs,
        "nonfinite_outputs": tally.nonfinite_outputs,
    }
    return layer.model_copy(update=figures)


def emulated_share(layers: Sequence[Layer]) -> float:
    """Return the share of the multiply-adds that are emulated, with each matrix counted once."""
    return sum(layer.k * layer.n for layer in layers if layer.emulated) / sum(layer.k * layer.n for layer in layers)


def worst_first(layers: Iterable[Layer]) -> list[Layer]:
    """Return the measured layers by rising SQNR, starting with any whose SQNR is NaN."""
    measured = [(layer.sqnr_db, layer) for layer in layers if layer.sqnr_db is not None]
    return [layer for _, layer in sorted(measured, key=lambda pair: -math.inf if math.isnan(pair[0]) else pair[0])]


def summarize(scheme: str, soc: str, options: dict[str, str | int], recipe: str, jobs: Iterable[JobResult]) -> Row:
    """Add up one scheme's jobs. They come in the text's order, so the sums don't depend on which finished first."""
    windows: list[WindowScore] = []
    tallies: dict[str, Tally] = {}
    seconds = 0.0
    for job in jobs:
        windows += job.windows
        seconds += job.seconds
        for name, tally in job.tallies.items():
            tallies[name] = tallies.get(name, Tally()) + tally
    layers = with_figures(job.layers, tallies)
    tokens = [window.tokens for window in windows]
    losses, float_losses = [window.loss for window in windows], [window.float_loss for window in windows]
    return Row(
        scheme=scheme,
        soc=soc,
        options=options,
        recipe=recipe,
        emulated_share=emulated_share(layers),
        float_perplexity=perplexity(float_losses, tokens),
        perplexity=perplexity(losses, tokens),
        perplexity_change=perplexity_change(losses, float_losses, tokens),
        kl=mean_per_token([window.kl for window in windows], tokens, (0, math.inf)),
        top1_agreement=proportion([window.agreed for window in windows], tokens),
        seconds=seconds,
        windows=windows,
        layers=layers,
    )


def difference(row: Row, baseline: Row) -> Difference:
    """Compare two rows window by window, which is sharper than comparing their intervals.

    They may come from different studies of one model and text, such as with and without a skipped layer.
    """
    if len(row.windows) != len(baseline.windows) or not all(
        a.tokens == b.tokens and math.isclose(a.float_loss, b.float_loss, rel_tol=1e-4)
        for a, b in zip(row.windows, baseline.windows, strict=True)
    ):
        raise StudyError("the rows cannot be paired: they come from different models, texts or windows")
    pairs = list(zip(row.windows, baseline.windows, strict=True))
    tokens = [window.tokens for window in row.windows]
    return Difference(
        perplexity_change([a.loss for a, _ in pairs], [b.loss for _, b in pairs], tokens),
        mean_per_token([a.kl - b.kl for a, b in pairs], tokens),
        mean_per_token([a.agreed - b.agreed for a, b in pairs], tokens, (-1, 1)),
    )

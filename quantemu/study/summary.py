"""From the sums that jobs return to the figures that a report shows."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantemu.errors import QuantemuWarning
from quantemu.io.errors import listing
from quantemu.study.discovery import group_of
from quantemu.study.errors import StudyError
from quantemu.study.records import Estimate, JobResult, Layer, Row, Tally, WindowScore
from quantemu.study.settings import Settings
from quantemu.study.statistics import mean_per_token, perplexity, perplexity_change, proportion

_MOST_MISSED = 0.1  # of the linear weights; with more left in float unasked, a row would flatter


class RowDifference(NamedTuple):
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
    figures: dict[str, float] = {"nonfinite_outputs": tally.nonfinite_outputs}
    if tally.inputs:
        figures |= {
            "input_saturation": tally.saturated / tally.inputs,
            "input_underflow": tally.underflowed / tally.inputs,
        }
    if tally.compared:
        with np.errstate(divide="ignore", invalid="ignore"):
            figures["sqnr_db"] = float(10 * np.log10(np.divide(tally.signal, tally.noise))) if tally.noise else math.inf
    return layer.model_copy(update=figures)


def total_weights(layers: Iterable[Layer]) -> int:
    """Count the linear weights but for the routers', which no deployment quantizes."""
    return sum(layer.k * layer.n for layer in layers if layer.status != "router")


def emulated_share(layers: Sequence[Layer]) -> float:
    return total_weights(layer for layer in layers if layer.emulated) / total_weights(layers)


def check_coverage(layers: Sequence[Layer]) -> None:
    """Stop a study of a model of which much stays in float, though nobody asked for that."""
    missed = [layer for layer in layers if layer.status in ("unsupported", "not called")]
    if (share := total_weights(missed) / total_weights(layers)) > _MOST_MISSED:
        kinds = dict.fromkeys(kind_of(layer.name) for layer in sorted(missed, key=lambda layer: -layer.k * layer.n))
        raise StudyError(
            f"{share:.0%} of the model's linear weights cannot be emulated: {listing(kinds)}. Only plain linear "
            "layers and gated experts without biases can be. To study the rest, name these in skip (--skip)"
        )


def kind_of(name: str) -> str:
    """What follows the last block number: "mlp.c_fc" for "transformer.h.3.mlp.c_fc"."""
    parts = name.split(".")
    numbered = [i for i, part in enumerate(parts[:-1]) if part.isdigit()]
    return ".".join(parts[numbered[-1] + 1 :] if numbered else parts)


def by_sqnr(layers: Iterable[Layer]) -> list[Layer]:
    measured = [(layer.sqnr_db, layer) for layer in layers if layer.sqnr_db is not None]
    return [layer for _, layer in sorted(measured, key=lambda pair: -math.inf if math.isnan(pair[0]) else pair[0])]


def worst_first(layers: Iterable[Layer]) -> list[Layer]:
    """Return the measured layers by rising SQNR, starting with any whose SQNR is NaN."""
    ranked = by_sqnr(layers)
    if not ranked:
        warnings.warn(
            "no layer has an SQNR; run the study with sqnr=True, or rank with sensitivity=True", QuantemuWarning, 2
        )
    return ranked


def mean_kl(windows: Sequence[WindowScore]) -> Estimate:
    return mean_per_token([window.kl for window in windows], [window.tokens for window in windows], (0, math.inf))


def _deployment(layers: Sequence[Layer]) -> tuple[bool, list[str]]:
    """Return whether vllm-ascend would run these layers as they were run, and notes on every departure."""
    emulated = [layer for layer in layers if layer.emulated]
    counts = Counter(note for layer in emulated for note in layer.note.split("; ") if note)
    notes = [f"In {count} of {len(emulated)} layers: {note}." for note, count in counts.items()]
    types: dict[str, set[tuple[bool, str]]] = {}
    for layer in layers:
        types.setdefault(group_of(layer.name), set()).add((layer.emulated, layer.method))
    obstacles = [f"vllm-ascend needs one type for all of {name}" for name, found in types.items() if len(found) > 1][:1]
    if lacking := dict.fromkeys(kind_of(layer.name) for layer in emulated if not layer.method):
        some = any(layer.method for layer in emulated)
        obstacles.append(f"vllm-ascend has no such method{f' for {listing(lacking)}' if some else ''}")
    return not obstacles, [f"Not deployable: {obstacle}." for obstacle in obstacles] + notes


def summarize(name: str, recipe: str, settings: Settings, checkpoint: str | None, jobs: Sequence[JobResult]) -> Row:
    """Add up one row's jobs. They come in the text's order, so the sums don't depend on which finished first."""
    windows = [window for job in jobs for window in job.windows]
    tallies: dict[str, Tally] = {}
    described = {layer.name: layer for layer in jobs[0].layers}
    for job in jobs:
        described |= {layer.name: layer for layer in job.layers if layer.name in job.tallies}
        for layer_name, tally in job.tallies.items():
            tallies[layer_name] = tallies.get(layer_name, Tally()) + tally
    layers = with_figures(described.values(), tallies)
    tokens = [window.tokens for window in windows]
    losses, float_losses = [window.loss for window in windows], [window.float_loss for window in windows]
    deployable, notes = _deployment(layers)
    return Row(
        scheme=name,
        method=", ".join(dict.fromkeys(layer.method for layer in layers if layer.method)),
        deployable=deployable,
        notes=notes,
        checkpoint_sha256=checkpoint,
        dtype=str(settings.dtype),
        soc=settings.soc,
        options=settings.options._asdict(),
        recipe=recipe,
        emulated_share=emulated_share(layers),
        float_perplexity=perplexity(float_losses, tokens),
        perplexity=perplexity(losses, tokens),
        perplexity_change=perplexity_change(losses, float_losses, tokens),
        kl=mean_kl(windows),
        top1_agreement=proportion([window.agreed for window in windows], tokens),
        seconds=sum(job.seconds for job in jobs),
        windows=windows,
        layers=layers,
    )


def difference(row: Row, baseline: Row) -> RowDifference:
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
    return RowDifference(
        perplexity_change([a.loss for a, _ in pairs], [b.loss for _, b in pairs], tokens),
        mean_per_token([a.kl - b.kl for a, b in pairs], tokens),
        mean_per_token([a.agreed - b.agreed for a, b in pairs], tokens, (-1, 1)),
    )

"""A report's plots, as SVG."""

import io
import math
from collections.abc import Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from quantemu.study.records import Estimate, Row, Sensitivity
from quantemu.study.summary import kind_of

_INK, _MUTED, _GRID, _ACCENT = "#1c2430", "#5d6878", "#e3e7ec", "#1f5fa8"
_MARKERS = "os^Dv<>PX*"
_WIDE, _NARROW = 11.0, 4.8  # inches
_MOST_TICKS = 8
_LINEAR_CHANGES = 0.2  # a larger change would squeeze the others together on a linear axis


def accuracy_plot(rows: Sequence[Row], narrow: bool) -> bytes:
    """Each row's three figures with their intervals, side by side or, if `narrow`, one below the other."""
    size = (_NARROW, 3 * (0.7 + 0.22 * len(rows))) if narrow else (_WIDE, 1.0 + 0.3 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    grid = (3, 1) if narrow else (1, 3)
    change, kl, top1 = figure.subplots(*grid, sharey=True, gridspec_kw={"wspace": 0.06})
    _draw_changes(change, [row.perplexity_change for row in rows])
    if any(0 < row.kl.value < math.inf for row in rows):
        kl.set_xscale("log")
    _draw_intervals(kl, "KL divergence (nats)", [row.kl for row in rows], 1)
    _draw_intervals(top1, "Top-1 agreement (%)", [row.top1_agreement for row in rows], 100)
    _label_decades(kl)
    change.set_yticks(range(len(rows)), [_short(row.label, narrow) for row in rows], color=_INK, parse_math=False)
    change.set_ylim(len(rows) - 0.4, -0.6)
    return _svg(figure)


def sqnr_plot(rows: Sequence[Row], narrow: bool) -> bytes:
    """Each row's layers in the model's order, with a colour for each kind of layer."""
    columns = 1 if narrow else min(len(rows), 3)
    lines = math.ceil(len(rows) / columns)
    size = (_NARROW, 1.4 + 1.4 * lines) if narrow else (_WIDE, 1.0 + 1.9 * lines)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).ravel()
    kinds = list(
        dict.fromkeys(kind_of(layer.name) for row in rows for layer in row.layers if layer.sqnr_db is not None)
    )
    keys = [
        Line2D([], [], color=colormaps["tab10"](i % 10), marker=_MARKERS[i % 10], markersize=3.5, linestyle="none")
        for i in range(len(kinds))
    ]
    for panel, row in zip(panels, rows, strict=False):
        for kind, key in zip(kinds, keys, strict=True):
            places = [
                i for i, layer in enumerate(row.layers) if layer.sqnr_db is not None and kind_of(layer.name) == kind
            ]
            (points,) = panel.plot(places, [row.layers[i].sqnr_db for i in places])
            points.set(color=key.get_color(), marker=key.get_marker(), markersize=3.5, linestyle="none")
        _style(panel, _short(row.label, False))
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    for panel in panels[len(rows) :]:
        panel.set_visible(False)
    for panel in panels[: len(rows)][-columns:]:
        panel.tick_params(labelbottom=True)
    figure.supylabel("SQNR (dB)", color=_MUTED, fontsize=10)
    figure.supxlabel("Layer, in the model's order", color=_MUTED, fontsize=10)
    if 0 < len(kinds) <= len(_MARKERS):
        legend = figure.legend(
            keys, kinds, loc="outside upper center", ncols=2 if narrow else 4, frameon=False, markerscale=1.6
        )
        for text in legend.get_texts():
            text.set(parse_math=False, fontsize=9)
    return _svg(figure)


def keeping_plot(found: Sensitivity, narrow: bool) -> bytes:
    """KL against the share of the weights that is kept in float, with a ring round the exclude list's point."""
    figure = Figure(figsize=(_NARROW if narrow else _WIDE, 3.2), layout="constrained")
    axes = figure.subplots()
    shares = [100 * point.share for point in found.curve]
    axes.plot(shares, [point.kl.value for point in found.curve], "o-", color=_ACCENT, markersize=4.5, clip_on=False)
    for share, point in zip(shares, found.curve, strict=True):
        if point.kl.low is not None and point.kl.high is not None:
            axes.plot([share, share], [point.kl.low, point.kl.high], color=_ACCENT, alpha=0.55, lw=2)
        if point.groups == found.chosen:
            axes.plot(share, point.kl.value, "o", color=_INK, markersize=12, fillstyle="none", label="exclude.yaml")
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Weights kept in float (%)", color=_MUTED, fontsize=10)
    axes.legend(frameon=False, fontsize=9)
    _style(axes, "KL divergence (nats)")
    return _svg(figure)


def _short(label: str, narrow: bool) -> str:
    """Keep the end of a checkpoint's path, which would otherwise leave no room for the plot."""
    most = 28 if narrow else 40
    printable = "".join(character if character.isprintable() else "?" for character in label)
    return printable if len(printable) <= most else f"…{printable[1 - most :]}"


def _draw_changes(axes: Axes, changes: Sequence[Estimate]) -> None:
    title = "Perplexity change (%)"
    if any(change.value > _LINEAR_CHANGES for change in changes):
        title = "Perplexity change (%, log beyond ±1)"
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))  # "100k", as whole numbers would run into each other
    axes.axvline(0, color=_MUTED, linewidth=0.8)
    _draw_intervals(axes, title, changes, 100)
    ticks = list(axes.get_xticks())
    if axes.get_xscale() == "symlog" and len(ticks) > _MOST_TICKS and 0 in ticks:
        low, high = axes.get_xlim()
        axes.set_xticks([tick for tick in ticks[ticks.index(0) % 2 :: 2] if low <= tick <= high])


def _draw_intervals(axes: Axes, title: str, estimates: Sequence[Estimate], factor: float) -> None:
    for place, estimate in enumerate(estimates):
        if not math.isfinite(estimate.value):
            axes.text(0.5, place, "not finite", transform=axes.get_yaxis_transform(), ha="center", va="center")
            continue
        if estimate.low is not None and estimate.high is not None:
            axes.plot([estimate.low * factor, estimate.high * factor], [place, place], color=_ACCENT, alpha=0.55, lw=2)
        axes.plot(estimate.value * factor, place, "o", color=_ACCENT, markersize=4.5)
    _style(axes, title)


def _label_decades(axes: Axes) -> None:
    """Widen a logarithmic axis to whole decades, so that it always has labels."""
    if axes.get_xscale() == "log":
        low, high = axes.get_xlim()
        axes.set_xlim(10.0 ** math.floor(math.log10(low)), 10.0 ** math.ceil(math.log10(high)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10, color=_INK, fontweight="bold", parse_math=False)
    axes.grid(color=_GRID)
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0, labelsize=9, labelcolor=_MUTED)
    axes.spines[:].set_color(_GRID)


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()

"""A report as tables: for people, and as CSV."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Mapping

from quantemu.study.records import Estimate, Layer, Report, Row
from quantemu.study.summary import worst_first

HEADINGS = ("Scheme", "Chip", "Emulated", "Perplexity", "Change", "KL (nats)", "Top-1", "Lowest SQNR")
FEW_WINDOWS = 8  # with fewer, the spread between windows is itself poorly known
_FORMULA_STARTS = ("=", "+", "-", "@")


def figure(value: float, digits: int = 3) -> str:
    """Show some significant digits, without an exponent for everyday magnitudes."""
    if not math.isfinite(value) or not 1e-5 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def change(value: float) -> str:
    return f"{value:+.2%}" if abs(value) < 1 else f"{'+' if value > 0 else ''}{figure(100 * value)}%"


def share(value: float | None) -> str:
    """Show a share, never rounding a part to all or nothing."""
    if value is None:
        return ""
    if value in (0, 1):
        return f"{value:.0%}"
    return "<0.01%" if value < 1e-4 else ">99.99%" if value > 0.9999 else f"{value:.2%}"


def with_interval(estimate: Estimate, show: Callable[[float], str]) -> tuple[str, str]:
    if estimate.low is None or estimate.high is None:
        return show(estimate.value), ""
    return show(estimate.value), f"({show(estimate.low)} to {show(estimate.high)})"


def cells(row: Row) -> list[tuple[str, str]]:
    """Return a row under HEADINGS. Each cell is a value and a remark on it."""
    worst = worst_first(row.layers)[:1]
    return [
        (row.scheme, ""),
        (row.soc, ""),
        (share(row.emulated_share), ""),
        (figure(row.perplexity, 4), ""),
        with_interval(row.perplexity_change, change),
        with_interval(row.kl, figure),
        with_interval(row.top1_agreement, "{:.1%}".format),
        (f"{worst[0].sqnr_db:.1f} dB", worst[0].name) if worst else ("", ""),
    ]


def float_cells(report: Report) -> list[tuple[str, str]]:
    values = ("float32", "", "", figure(report.rows[0].float_perplexity, 4), "", "", "", "")
    return [(value, "") for value in values]


def markdown(report: Report) -> str:
    """Return the summary as a Markdown table, whose columns line up in a terminal too, with the recipes below it."""
    lines = [list(HEADINGS)]
    for *figures, (sqnr, _) in [float_cells(report), *map(cells, report.rows)]:
        lines.append([*(" ".join(cell).strip() for cell in figures), sqnr])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    windows = len(report.rows[0].windows)
    method = (
        f"{report.tokens:,} tokens in {windows} windows of up to {report.window}. Brackets: 95% confidence intervals."
        if windows > 1
        else f"{report.tokens:,} tokens in one window, which gives no confidence intervals."
    )
    if 1 < windows < FEW_WINDOWS:
        method += " They are rough with so few windows."
    recipes = dict.fromkeys(f"- {row.scheme}: {row.recipe}" for row in report.rows)
    return "\n".join([*table, "", method, "", *recipes, ""])


def summary_csv(report: Report) -> bytes:
    return _csv({"model": report.model, "text": report.text, **_flatten(row)} for row in report.rows)


def layers_csv(report: Report) -> bytes:
    return _csv(
        {"scheme": row.scheme, "soc": row.soc, **layer.model_dump()} for row in report.rows for layer in row.layers
    )


def padding(layer: Layer) -> str:
    padded = (layer.padded_k, layer.padded_n)
    return "" if padded in ((None, None), (layer.k, layer.n)) else f"{layer.padded_k} x {layer.padded_n}"


def _flatten(row: Row) -> dict[str, object]:
    columns: dict[str, object] = {}
    for name, value in row:
        if isinstance(value, Estimate):
            columns |= {name: value.value, f"{name}_low": value.low, f"{name}_high": value.high}
        elif isinstance(value, dict):
            columns |= value
        elif not isinstance(value, list):
            columns[name] = value
    return columns


def _csv(records: Iterable[Mapping[str, object]]) -> bytes:
    rows = [{name: _as_text(value) for name, value in record.items()} for record in records]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def _as_text(value: object) -> object:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value

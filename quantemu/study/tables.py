"""A report as tables: for people, and as CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from quantemu.study.records import Estimate, Layer, Report, Row, Sensitivity
from quantemu.study.summary import by_sqnr

_HEADINGS = ("Scheme", "Method", "Chip", "Emulated", "Perplexity", "Change", "KL (nats)", "Top-1", "Lowest SQNR")
GROUP_HEADINGS = ("Group", "Share", "KL alone (nats)", "Kept")
_GROUPS_SHOWN = 10
FEW_WINDOWS = 8  # with fewer, the spread between windows is itself poorly known
_FORMULA_STARTS = ("=", "+", "-", "@")
# What Markdown would read as markup. An underscore inside a word is none, nor is the sign in "<0.01%".
_MARKUP = re.compile(r"[\\|`*\[&~$]|<(?!0\.01%)|(?<![^\W_])_|_(?![^\W_])")
Cell = tuple[str, str]  # a value, and a remark on it


def figure(value: float, digits: int = 3) -> str:
    """Show some significant digits, without an exponent for everyday magnitudes."""
    if not math.isfinite(value) or not 1e-5 <= abs(value) < 1e7:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def change(value: float, digits: int = 3) -> str:
    return f"{value:+.{digits - 1}%}" if abs(value) < 1 else f"{'+' if value > 0 else ''}{figure(100 * value, digits)}%"


def percent(value: float, digits: int = 3) -> str:
    return f"{value:.{digits - 2}%}"


def share(value: float | None) -> str:
    """Show a share, never rounding a part to all or nothing."""
    if value is None:
        return ""
    if value in (0, 1):
        return f"{value:.0%}"
    return "<0.01%" if value < 1e-4 else ">99.99%" if value > 0.9999 else f"{value:.2%}"


def with_interval(estimate: Estimate, show: Callable[[float, int], str]) -> Cell:
    """Show a value and its interval, with as many digits as it takes to tell the ends apart."""
    if estimate.low is not None and estimate.high is not None:
        for digits in range(3, 12):
            low, high = show(estimate.low, digits), show(estimate.high, digits)
            if low != high:
                return show(estimate.value, digits), f"({low} to {high})"
    return show(estimate.value, 3), ""


def headings(report: Report) -> Sequence[str]:
    return _HEADINGS if any(by_sqnr(row.layers) for row in report.rows) else _HEADINGS[:-1]


def cells(report: Report, row: Row) -> list[Cell]:
    """Return a row under `headings`."""
    worst = by_sqnr(row.layers)[:1]
    return [
        (row.scheme, ""),
        (row.method, "" if row.deployable is not False else "(not deployable)" if row.method else "not deployable"),
        (row.soc, ""),
        (share(row.emulated_share), ""),
        (figure(row.perplexity, 4), ""),
        with_interval(row.perplexity_change, change),
        with_interval(row.kl, figure),
        with_interval(row.top1_agreement, percent),
        (f"{worst[0].sqnr_db:.1f} dB" if worst else "", ""),
    ][: len(headings(report))]


def float_cells(report: Report) -> list[Cell]:
    values = {"Scheme": "float32", "Perplexity": figure(report.rows[0].float_perplexity, 4)}
    return [(values.get(heading, ""), "") for heading in headings(report)]


def group_cells(found: Sensitivity) -> list[list[Cell]]:
    """Return the ranked groups under GROUP_HEADINGS."""
    return [
        [
            (group.name, ""),
            (share(group.share), ""),
            with_interval(group.kl, figure),
            ("yes" * (rank < found.chosen), ""),
        ]
        for rank, group in enumerate(found.groups)
    ]


def advice(found: Sensitivity) -> str:
    none, chosen = found.curve[0], next(point for point in found.curve if point.groups == found.chosen)
    if not found.chosen:
        return "Only one group was quantized, so there is nothing to choose."
    return (
        f"Keeping the first {chosen.groups} of {len(found.groups)} groups in float, {share(chosen.share)} of the "
        f"weights, takes KL from {figure(none.kl.value)} to {figure(chosen.kl.value)}. They are listed in exclude.yaml."
    )


def sample(report: Report) -> str:
    """Say what the figures were measured on, and how far their intervals go."""
    windows = len(report.rows[0].windows)
    text = f"{report.tokens:,} tokens in {windows} window{'s' * (windows > 1)} of up to {report.window}"
    if report.begin_tokens is not None:
        text += f", with {'the' if report.begin_tokens else 'no'} begin token"
    if all(row.top1_agreement.low is None for row in report.rows):
        return f"{text}. That is too few for confidence intervals: use a longer text or a shorter window."
    return (
        f"{text}. Brackets: 95% confidence intervals.{' They are rough with so few windows.' * (windows < FEW_WINDOWS)}"
    )


def _markdown_table(names: Sequence[str], rows: Iterable[list[Cell]]) -> list[str]:
    lines = [list(names), *([_escaped(" ".join(cell)).strip() for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _escaped(text: str) -> str:
    return _one_line(_MARKUP.sub(r"\\\g<0>", text))


def markdown(report: Report) -> str:
    """Return the summary as a Markdown table, whose columns line up in a terminal too, with the recipes below it."""
    lines = _markdown_table(headings(report), [float_cells(report), *(cells(report, row) for row in report.rows)])
    recipes = dict.fromkeys(_escaped(" ".join([f"- {row.scheme}:", row.recipe, *row.notes])) for row in report.rows)
    lines += ["", sample(report), "", *recipes, ""]
    for row in report.rows:
        if row.sensitivity:
            table = _markdown_table(GROUP_HEADINGS, group_cells(row.sensitivity)[:_GROUPS_SHOWN])
            lines += [f"{_escaped(row.label)}: {advice(row.sensitivity)}", "", *table, ""]
    return "\n".join(lines)


def exclude_yaml(report: Report) -> bytes:
    """Return a YAML document for each ranked row, with the `exclude` list of msmodelslim's linear_quant."""
    documents = [
        f"# {_one_line(row.label)}\nexclude:{'' if row.sensitivity.exclude else ' []'}\n"
        + "".join(f"- {json.dumps(name)}\n" for name in row.sensitivity.exclude)
        for row in report.rows
        if row.sensitivity
    ]
    return "---\n".join(documents).encode()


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
        elif name == "notes":
            columns[name] = " ".join(value)
        elif name not in ("windows", "layers", "sensitivity"):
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

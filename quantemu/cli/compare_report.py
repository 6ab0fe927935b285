"""What `quantemu compare` prints."""

import math

import typer

from quantemu.cli.tables import number, paragraph, table, title
from quantemu.diagnosis import Cause, Comparison, Difference
from quantemu.io.dtypes import dtype_name

_BAR = 30


def _percent(share: float) -> str:
    """Round down near 100%, so that only a whole match shows as that."""
    return f"{math.floor(share * 1e6) / 1e4:g}%" if share > 0.99 else f"{100 * share:.3g}%"


def _where(output: Difference) -> str:
    axes = [*(f"axis {axis}" for axis in range(len(output.shape) - 2)), "rows", "columns"][-len(output.shape) :]
    spans = zip(axes, output.spans, output.shape, strict=False)
    return "; ".join(f"{axis} {s.first} to {s.last} ({s.distinct} of {length})" for axis, s, length in spans)


def _print_output(output: Difference) -> None:
    head = f"{output.name}, {dtype_name(output.dtype)} {list(output.shape)}:"
    if output.mismatches:
        share = _percent(output.mismatches / output.compared)
        typer.echo(f"{head} not bit-exact. {output.mismatches:,} of {output.compared:,} elements differ ({share}).")
    else:
        typer.echo(f"{head} bit-exact in all {output.compared:,} elements.")
    if output.other_nans:
        paragraph(f"{output.other_nans:,} are NaN in both with different bits, which counts as equal.", "  ")
    if not output.mismatches:
        return
    paragraph(f"Within {_where(output)}.", "  ")
    tallest = max(output.histogram.values())
    bins = ((ulp, count) for ulp, count in output.histogram.items() if count)
    bars = ((ulp, f"{count:,}", "#" * math.ceil(_BAR * count / tallest)) for ulp, count in bins)
    table(("ULP", "Elements", ""), bars, right=(1,))
    if output.worst:
        worst = (
            (list(e.at), number(e.golden), e.golden_bits, number(e.dump), e.dump_bits, f"{e.ulp:,.0f}")
            for e in output.worst
        )
        table(("Worst", "Golden", "Bits", "Dump", "Bits", "ULP"), worst, right=(1, 3, 5))
    table(("Verdict", "Result", "Why"), ((name, *verdict) for name, verdict in output.verdicts.items()))
    typer.echo()


def _print_cause(cause: Cause) -> None:
    typer.echo(f"  {cause.name} (match rate {_percent(cause.match_rate)})")
    text = f"As if {cause.detail}."
    if not cause.complete:
        text += f" It gives {cause.explained:,} of the {cause.explained + cause.unexplained:,} mismatches"
        text += f", but would also change {cause.contradicted:,} equal elements." if cause.contradicted else "."
    paragraph(text + (" A correct chip may do this." if cause.possible_on_chip else ""), "    ")


def _print_causes(comparison: Comparison) -> None:
    if comparison.explained:
        several = len(comparison.causes) > 1
        typer.echo(f"{'Each of these causes' if several else 'This cause'} reproduces the dump:")
    else:
        tried = f"Tried: {', '.join(comparison.tried)}." if comparison.tried else "None applies to this call."
        paragraph(f"Unexplained: no known cause reproduces the dump. {tried}")
        if comparison.causes:
            typer.echo("A part of it fits:")
    for cause in comparison.causes:
        _print_cause(cause)
    if comparison.split_k:
        paragraph(comparison.split_k)


def print_comparison(comparison: Comparison, searched: bool) -> None:
    typer.echo(title(comparison.case))
    for output in comparison.outputs.values():
        _print_output(output)
    if searched and comparison.mismatches:
        _print_causes(comparison)
    for note in comparison.notes:
        paragraph(f"Note: {note}")
    rule = "equal bits" if comparison.verdict == "binary" else comparison.verdict
    if comparison.missing and comparison.dumps_pass:
        typer.echo(f"INCOMPLETE: give a dump of {', '.join(comparison.missing)}, or leave it out with --ignore")
    else:
        typer.echo(f"{'MATCH' if comparison.match else 'MISMATCH'} by {rule}")

"""Text for reports, laid out alike on every terminal and in every log."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer

from quantemu.cli.failures import printable
from quantemu.cli.shared import console

if TYPE_CHECKING:
    from quantemu.cases import Case

WIDTH = 100  # of prose. A table is as wide as its cells, so that a number is never cut in two.


def paragraph(text: str, indent: str = "") -> None:
    typer.echo(
        textwrap.fill(printable(text), WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    )


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """Print a table after an empty line. `right` lists the columns that are aligned to the right."""
    from rich.table import Table

    grid = Table(*headers, box=None, padding=(0, 0, 0, 2))
    for column in right:
        grid.columns[column].justify = "right"
    for row in rows:
        grid.add_row(*map(printable, row))
    screen = console()
    screen.size = 10_000, 100
    with screen.capture() as captured:
        screen.print(grid)
    typer.echo("".join(f"\n{line.rstrip()}" for line in captured.get().splitlines()))


def number(value: float) -> str:
    """Show enough digits to tell any two float32 values apart."""
    return str(value) if isinstance(value, int) else f"{value:.9g}"


def title(case: "Case") -> str:
    options = "".join(f", {name}={value}" for name, value in case.options.items())
    return printable(f"{case.name}: {case.operator} on {case.soc}{options}")

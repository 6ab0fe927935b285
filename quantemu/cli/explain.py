"""quantemu explain."""

import json
import re
from typing import Annotated, Any

import typer

from quantemu.cli.shared import CasePath, Json, with_case_options
from quantemu.cli.tables import number, paragraph, table, title
from quantemu.evidence import Level
from quantemu.io.errors import InputError


def _index(text: str) -> tuple[int, ...]:
    """Take an index as it is typed, or as `compare` prints it."""
    if not re.fullmatch(r"\s*[\[(]?\s*-?\d{1,18}(\s*,\s*-?\d{1,18})*\s*[\])]?\s*", text):
        raise InputError(f"--at takes an index for each axis of the output, such as 3,17, got {text!r}")
    return tuple(map(int, re.findall(r"-?\d+", text)))


@with_case_options
def explain(
    path: CasePath,
    at: Annotated[str, typer.Option(metavar="M,N", help="The element's row and column, after any batch indices.")],
    brief: Annotated[bool, typer.Option("--brief", help="Leave out the blocks along k, and the evidence.")] = False,
    *,
    loading: dict[str, Any],
    as_json: Json = False,
) -> None:
    """Trace one output element through every rounding, with the evidence for each step."""
    from quantemu import diagnosis
    from quantemu.cases import load_case

    index = _index(at)
    explanation = diagnosis.explain(load_case(path, **loading), index)
    if as_json:
        typer.echo(json.dumps(explanation.to_dict(), indent=2))
        return
    typer.echo(f"{title(explanation.case)}\n{explanation.output}{list(index)}")
    stages = [stage for stage in explanation.stages if not (brief and stage.k)]
    headers = ["k", "Step", "Value", "Hex", "Evidence"]
    rows = [[f"{s.k[0]}-{s.k[1]}" if s.k else "", s.step, number(s.value), s.hex, s.level] for s in stages]
    first = 0 if any(stage.k for stage in stages) else 1
    table(headers[first:], (row[first:] for row in rows), right=(2 - first,))
    if not brief:
        typer.echo()
        for evidence in explanation.evidence:
            typer.echo(f"{evidence.step} ({evidence.level})")
            paragraph(evidence.basis, "  ")
            paragraph(f"Not known: {evidence.unknown}", "  ")
        if any(evidence.level in (Level.DEVICE, Level.DEVICE_IN_PART) for evidence in explanation.evidence):
            paragraph("Evidence from a device is what a third party reports. This project measured none.")

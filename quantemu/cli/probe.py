"""quantemu probe."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantemu.cli import failures
from quantemu.cli.shared import Force, Json, Soc
from quantemu.cli.tables import paragraph, table
from quantemu.io.errors import InputError

if TYPE_CHECKING:
    from quantemu.diagnosis import Findings


def _print_findings(found: "Findings") -> None:
    device = ", ".join(f"{name} {value}" for name, value in found.device.items())
    paragraph(f"Probes for {found.soc}. {f'Results from: {device}.' if device else 'No record says what ran them.'}")
    rows = ((f.experiment, f.question, f.status, " or ".join(f.fits) or "-", f.emulated) for f in found.findings)
    table(("", "Question", "Result", "The chip's rule", "The emulator's"), rows, right=(0,))
    typer.echo()
    for finding in found.findings:
        if finding.status == "none fits":
            paragraph(f"No candidate fits {finding.question}. The chip gave {', '.join(finding.observed)}.")
        elif finding.error:
            paragraph(f"{finding.question} failed on the device: {finding.error}")
    counts = Counter(finding.status for finding in found.findings)
    paragraph(", ".join(f"{status}: {count}" for status, count in counts.items()))
    if found.options:
        typer.echo("To make the emulator follow this device, use:")
        typer.echo("  " + " ".join(f"--option {name}={value}" for name, value in found.options.items()))
        settings = ", ".join(f"{name}={json.dumps(value)}" for name, value in found.options.items())
        typer.echo(f'  quantemu.set_soc("{found.soc}", {settings})')
    differing = [finding for finding in found.findings if finding.status == "differs"]
    for finding in differing:
        for name, value in finding.options.items() - found.options.items():
            paragraph(f"Only for calls like that of {finding.question}, use: --option {name}={value}")
    if lacking := [finding.question for finding in differing if not finding.options]:
        paragraph(f"No option makes the emulator follow the device in {', '.join(lacking)}.")


def probe(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The probes' folder.")] = Path("probes"),
    check: Annotated[bool, typer.Option("--check", help="Read the results that a device left in DIR.")] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="QUESTION", help="Write only these questions. Takes wildcards.")
    ] = None,
    soc: Soc = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write cases that show which rules a chip follows, or check their results. Exits with 1 if they aren't ours."""
    from quantemu import diagnosis
    from quantemu.diagnosis.probes.folder import SCRIPT
    from quantemu.diagnosis.records import VERSION

    if not check:
        questions = diagnosis.write_probes(folder, soc, only=only, force=force)
        if as_json:
            typer.echo(json.dumps({"version": VERSION, "folder": str(folder), "questions": questions}, indent=2))
        else:
            paragraph(f"Wrote {len(questions)} probes to {folder}.")
            paragraph(f"Copy the folder to a machine with the chip and torch_npu, and run `python {SCRIPT}` there.")
            paragraph("Then bring it back, and run `quantemu probe --check` on it.")
        return
    if soc or only or force:
        raise InputError("--soc, --only and --force are for writing probes; --check reads all that the folder holds")
    found = diagnosis.check_probes(folder)
    if as_json:
        typer.echo(json.dumps(found.to_dict(), indent=2))
    else:
        _print_findings(found)
    if not found.as_emulated:
        raise typer.Exit(failures.MISMATCH)

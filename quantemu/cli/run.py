"""quantemu run."""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quantemu.cli import failures
from quantemu.cli.shared import CasePath, Force, Form, Json, each_case, with_case_options
from quantemu.cli.tables import title

if TYPE_CHECKING:
    from quantemu.cases import Case


def _show(case: "Case", paths: dict[str, Path], quiet: bool) -> dict[str, Any]:
    from quantemu.cases import read_record

    if case.seeded:
        saved = "it is seeded" if case.declared else "seeded data is saved with the outputs"
        failures.say("note", f"{case.name} has no data for {', '.join(case.seeded)}; {saved}")
    if not quiet:
        typer.echo(title(case))
        for name, path in paths.items():
            typer.echo(failures.printable(f"  {name}: {case.outputs[name]} -> {path}"))
    return {"outputs": {name: {"file": str(path), "record": read_record(path)} for name, path in paths.items()}}


@with_case_options
def run(
    path: CasePath,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FOLDER", help="Where to write. The default is golden/ beside the case."),
    ] = None,
    form: Annotated[Form | None, typer.Option("--as", help="The outputs' file form. The default is bin.")] = None,
    *,
    loading: dict[str, Any],
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compute a case's golden outputs, or those of every case in a csv or dump."""
    from quantemu.cases import find_cases, save_results
    from quantemu.cases.case import folder_name
    from quantemu.cases.loading import only_case

    found = find_cases(path, **loading)
    if loading["tensors"]:
        found = [only_case(found, f"--tensor is for one case, but {path} has")]
    wanted = sum(not case.skipped for case in found)

    def run_one(case: "Case") -> dict[str, Path]:
        folder = out / folder_name(case.name) if out and wanted > 1 else out
        return save_results(case, case.run(), folder, form=form and form.value, force=force)

    reports = each_case(found, "Running", run_one, partial(_show, quiet=as_json))
    if as_json:
        typer.echo(json.dumps({"version": 1, "cases": reports}, indent=2))
    if any("error" in report for report in reports):
        raise typer.Exit(failures.BAD_INPUT)

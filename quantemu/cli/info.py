"""quantemu info."""

import json

import typer

from quantemu.cli.shared import Json, Soc, console


def info(soc: Soc = None, as_json: Json = False) -> None:
    """Show the version, the code path, the threads and the supported modes."""
    from rich import box
    from rich.table import Table

    from quantemu.cases import describe_installation

    facts = describe_installation(soc)
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
        return
    typer.echo(f"quantemu {facts['quantemu']} (Python {facts['python']}, NumPy {facts['numpy']})")
    typer.echo(f"code path: {facts['isa']} (this CPU has {', '.join(facts['available_isas'])})")
    typer.echo(f"threads:   {facts['threads']}{'' if facts['openmp'] else ' (built without OpenMP)'}")
    typer.echo(f"chip:      {facts['soc'] or 'none chosen'}")
    table = Table("Mode", "Chips", "What it is", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for mode in facts["modes"]:
        table.add_row(mode["name"], ", ".join(chip.removeprefix("Ascend") for chip in mode["chips"]), mode["title"])
    console().print(table, soft_wrap=False)

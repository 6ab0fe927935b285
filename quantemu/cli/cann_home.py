"""quantemu cann-home."""

import shlex
from pathlib import Path
from typing import Annotated

import typer


def cann_home(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write headers and libraries that stand in for the CANN toolkit, so that C++ programs run on the emulator."""
    from quantemu.capi.home import write_home

    write_home(folder)
    typer.echo("To build and run programs with it, set QUANTEMU_SOC and use:")
    typer.echo(f"  source {shlex.quote(str(folder.resolve() / 'set_env.sh'))}")

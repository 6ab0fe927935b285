"""The `quantemu` command. A command's module imports its machinery inside the function, so that --help is quick."""

from collections.abc import Callable

import typer

from quantemu.cli.cann_home import cann_home
from quantemu.cli.compare import compare
from quantemu.cli.explain import explain
from quantemu.cli.failures import reporting
from quantemu.cli.info import info
from quantemu.cli.new import new
from quantemu.cli.probe import probe
from quantemu.cli.run import run
from quantemu.cli.study import study

COMMANDS: list[Callable[..., None]] = [
    new,
    run,
    compare,
    explain,
    probe,
    study,
    cann_home,
    info,
]

app = typer.Typer(
    help="Compute the bits of Ascend's quantized matmul operators on a CPU, and find out why a dump differs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command()(reporting(command))


def _show_version(asked: bool) -> None:
    if asked:
        from quantemu import __version__

        typer.echo(f"quantemu {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", help="Show the version.", callback=_show_version, is_eager=True),
) -> None:
    pass


def main() -> None:
    app(prog_name="quantemu")

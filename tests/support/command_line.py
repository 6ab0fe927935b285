"""Run the `quantemu` command in this process."""

from typer.testing import CliRunner

from quantemu.cli import app


def quantemu(*arguments, code=0):
    """Return the result of a command that must exit with `code`."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result

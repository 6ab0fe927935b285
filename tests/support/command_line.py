"""Run the `quantemu` command in this process, alone or as a page of the docs shows it."""

import doctest
import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from quantemu.cli import app

DOCS = Path(__file__).parents[2] / "docs"


def _invoke(arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def quantemu(*arguments, code=0):
    """Return the result of a command that must exit with `code`."""
    result = _invoke(arguments)
    assert result.exit_code == code, result.output
    return result


def run_page(name):
    """Follow a page in the current folder, and return its commands' exit codes.

    A python block is run, a block that opens as ```toml FILE is saved, and a console block's commands must print what
    it shows, with ... for any text.
    """
    codes, names = [], {}
    for kind, file, text in re.findall(r"^```(\w+) ?(.*)\n((?s:.*?))^```", (DOCS / name).read_text("utf-8"), re.M):
        if file:
            Path(file).write_text(text, "utf-8")
        elif kind == "python":
            exec(text, names)
        elif kind == "console":
            for command, shown in re.findall(r"^\$ quantemu (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
                result = _invoke(shlex.split(command))
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(shown, result.output, flags), (command, result.output)
                codes.append(result.exit_code)
    return codes

"""The pytest plugin of the emulated and sanitized runs: it checks and reports what is under test."""

import platform
from pathlib import Path

import pytest


def pytest_sessionstart(session):
    from quantemu._kernels import runtime

    if session.config.rootpath not in Path(runtime.__file__).resolve().parents:
        raise pytest.UsageError(f"the kernels come from {runtime.__file__}, not from the special build")


def pytest_terminal_summary(terminalreporter):
    from support.bitwise import PATHS

    terminalreporter.write_line(f"code paths tested on {platform.machine()}: {', '.join(PATHS)}")

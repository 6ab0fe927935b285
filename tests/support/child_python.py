"""Run Python code in a new process, which can import the tests' helpers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def child_command(code):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n{textwrap.dedent(code)}",
    ]


def run_child(code, **variables):
    return subprocess.run(child_command(code), env=os.environ | variables, capture_output=True, text=True, timeout=120)


def child_output(code, **variables):
    """Return what the code prints. It must succeed."""
    finished = run_child(code, **variables)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()

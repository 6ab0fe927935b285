"""Which tests a run takes, and what it says of the rest."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

@pytest.mark.parametrize("number", range(20))
def test_quick(number): ...

@pytest.mark.slow
def test_exhaustive(): ...

@pytest.mark.model
def test_download(): ...
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a small suite under our conftest.py. Return the names of the tests that passed, and all that was printed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)

    def run_pytest(*arguments):
        text = subprocess.check_output([sys.executable, "-m", "pytest", "-rp", *arguments], cwd=tmp_path, text=True)
        return {line.partition("::")[2] for line in text.splitlines() if line.startswith("PASSED")}, text

    return run_pytest


def test_a_plain_run_says_what_it_left_out_and_how_to_include_it(run):
    passed, text = run()
    assert passed == {f"test_quick[{number}]" for number in range(20)}
    assert "Left out: 1 test(s), exhaustive, huge or long: add --slow" in text
    assert "-m model" in text
    assert run("--slow")[0] == passed | {"test_exhaustive"}
    assert run("-m", "model")[0] == {"test_download"}


def test_the_seed_chooses_the_sample(run):
    first, again, other = (run("--one-in", "4", "--sample", seed)[0] for seed in ("1f0e", "1f0e", "1f0f"))
    assert len(first) == len(other) == 5
    assert first == again != other

import os
import shutil
import subprocess

import pytest
from support.command_line import quantemu


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("the C library needs a C++ compiler")
    folder = tmp_path_factory.mktemp("capi") / "cann home é"
    quantemu("cann-home", folder)
    return folder


@pytest.fixture(scope="session")
def run_program(home):
    """Run a program with no variable but the library path and those given."""

    def run(*command, **variables):
        kept = {name: os.environ[name] for name in ("OMP_WAIT_POLICY", "OPENBLAS_NUM_THREADS") if name in os.environ}
        env = {"LD_LIBRARY_PATH": str(home / "lib64"), **kept, **variables}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    return run

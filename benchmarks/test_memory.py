"""A call needs room for its packed activations and a few megabytes a thread, never for a copy of its weights."""

import os
import platform
import subprocess
import sys

import pytest

from quantemu import _kernels

from .memory import CALLS
from .workloads import SIZE, THREADS

MB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the peak from Linux's /proc")
@pytest.mark.parametrize("name", CALLS)
def test_memory(pytestconfig, memory, name):
    command, environment = [sys.executable, "-m", "benchmarks.memory", name], {"OMP_NUM_THREADS": str(THREADS)}
    extra = int(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | environment))
    _, dtype, rows = CALLS[name]
    packed = _kernels.workspace_size(dtype, rows, SIZE) if rows else 0
    memory[name] = extra
    assert extra <= packed + 4 * MB * THREADS

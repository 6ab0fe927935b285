"""Two processes on the same two cores, as under pytest-xdist. Run as a module, this is one of them. Linux only."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import quantemu

from .workloads import Work, int8

CALLS, M, SIZE = 6000, 16, 1024


def two_processes(threads, calls=CALLS):
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("cannot confine a process to two cores here")
    children = []

    @contextmanager
    def started():
        command = [sys.executable, "-m", __name__, str(threads), str(calls)]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": Path(__file__).parents[1]}
        with ExitStack() as stack:
            children[:] = [stack.enter_context(subprocess.Popen(command, **options)) for _ in range(2)]
            wait()
            yield

    def wait():
        assert all(child.stdout.readline() for child in children), "a process has died"

    def call():
        for child in children:
            child.stdin.write(b"\n")
        wait()

    return Work(call, 2 * calls * 2 * M * SIZE * SIZE, context=started)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    quantemu.set_num_threads(int(sys.argv[1]))
    work = int8(M, "transposed", SIZE, SIZE)
    print("ready", flush=True)
    for _ in sys.stdin:
        for _ in range(int(sys.argv[2])):
            work.call()
        print("done", flush=True)

"""Check each measurement's result, then time it."""

import time
from functools import partial

import pytest
import threadpoolctl
import torch

import quantemu
from quantemu import _kernels

from .checks import check_bits
from .peers import UnfitPeerError
from .report import Timing
from .workloads import THREADS

LONG_CALL = 0.15  # seconds; a call that takes more is timed only once in a pass
FRAMES_PER_PASS = 45  # about a third of a chunk


@pytest.fixture(autouse=True)
def _settings():
    torch.set_num_threads(THREADS)
    with threadpoolctl.threadpool_limits(THREADS, "blas"), quantemu.soc("Ascend910B"):
        yield
    quantemu.set_num_threads(THREADS)


def wait_until_idle():
    """A library's workers spin for a while after its last call, and would take a core from whatever is timed next."""
    for _ in range(300):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    pytest.fail("some threads never stop spinning; is OMP_WAIT_POLICY set to active?")


def deeper(frames, call):
    """Call from further down the stack.

    CPython maps and unmaps a chunk of stack whenever a call crosses into it. Hot code that happens to sit on such a
    border takes twice as long, so each pass runs at another depth.
    """
    return deeper(frames - 1, call) if frames else call()


def seconds_for(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def test_speed(pytestconfig, benchmark, timings, peaks, side, label, earlier_passes):
    quantemu.set_num_threads(side.threads)
    try:
        work = side.makers[label](**(side.untimed if benchmark.disabled else {}))
    except UnfitPeerError as reason:
        pytest.skip(f"{label} doesn't count on this CPU: {reason}")
    benchmark.group = side.name
    benchmark.extra_info.update(label=label, operations=work.operations)
    with work.context():
        if benchmark.disabled:
            benchmark(partial(check_bits, work.call) if side.is_checked else work.call)
            return
        if side.is_checked and not earlier_passes:
            check_bits(work.call)
        wait_until_idle()
        time_it = benchmark.pedantic if seconds_for(work.call) > LONG_CALL else benchmark
        deeper(FRAMES_PER_PASS * earlier_passes, partial(time_it, work.call))
    timings.append(Timing(side.name, label, benchmark.stats["min"], work.operations, work.peak))
    is_first_of_ours = side.is_checked and side.threads == THREADS and label == next(iter(side.makers))
    if work.peak and is_first_of_ours and pytestconfig.getoption("targets"):
        peaks[work.peak] = max(peaks.get(work.peak, 0), _kernels.measure_peak(work.peak))  # it drifts too

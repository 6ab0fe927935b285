"""Check each measurement's result, then time it."""

import time
from functools import partial

import pytest
import threadpoolctl
import torch

import quantemu
from quantemu import _kernels

from .checks import check_bits
from .peers import InexactPeerError
from .report import Timing
from .targets import THREADS


@pytest.fixture(autouse=True)
def _settings():
    torch.set_num_threads(THREADS)
    with threadpoolctl.threadpool_limits(THREADS, "blas"), quantemu.soc("Ascend910B"):
        yield
    quantemu.set_num_threads(THREADS)


def wait_until_idle():
    """A library's workers spin for a while after its last call, and would take a core from whatever is timed next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.03)
        if time.process_time() - before < 0.002:
            return
    pytest.fail("some threads never stop spinning; is OMP_WAIT_POLICY set to active?")


def test_speed(benchmark, timings, peaks, measurement):
    quantemu.set_num_threads(measurement.threads)
    try:
        work = measurement.make()
    except InexactPeerError:
        pytest.skip(f"{measurement.label} is not exact on this CPU")
    benchmark.group = measurement.name
    benchmark.extra_info.update(label=measurement.label, operations=work.operations)
    call = work.call if measurement.is_peer else partial(check_bits, work.call)
    if benchmark.disabled:
        benchmark(call)
        return

    call()
    wait_until_idle()
    benchmark(work.call)
    timings.append(Timing(measurement.name, measurement.label, benchmark.stats["min"], work.operations, work.peak))
    if work.peak and not measurement.is_peer:  # the peak drifts too, so it gets the same chances
        peaks[work.peak] = max(peaks.get(work.peak, 0), _kernels.measure_peak(work.peak))

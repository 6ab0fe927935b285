"""Python threads, and the kernels' own."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.bitwise import running_on
from support.child_python import child_output
from support.public_calls import digest, digests, public_calls

import quantemu

needs_openmp = pytest.mark.skipif(not quantemu._kernels.HAS_OPENMP, reason="built without OpenMP")


def test_python_threads_with_different_chips_at_once(usual_digests):
    calls = public_calls() * 2
    with running_on(quantemu.get_isa(), 2), ThreadPoolExecutor(5) as pool:
        assert list(pool.map(digest, calls)) == [usual_digests[call[0]] for call in calls]


@pytest.mark.parametrize("threads", [3, 7, 64])
def test_more_threads_than_cores(usual_digests, threads):
    with running_on(quantemu.get_isa(), threads):
        assert digests() == usual_digests


@needs_openmp
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_omp_num_threads_sets_the_threads(threads):
    code = """
        import os
        import numpy as np
        import quantemu
        before = len(os.listdir("/proc/self/task"))
        quantemu.dynamic_mx_quant(np.ones((2048, 4096), np.float16))
        print(quantemu.get_num_threads(), 1 + len(os.listdir("/proc/self/task")) - before)
    """
    assert child_output(code, OMP_NUM_THREADS=str(threads)) == f"{threads} {threads}"


@pytest.mark.parametrize("threads", [0, -1, 2**40, 1.5, "2", None])
def test_a_bad_thread_count_is_refused(threads):
    before = quantemu.get_num_threads()
    with pytest.raises((ValueError, TypeError)):
        quantemu.set_num_threads(threads)
    assert quantemu.get_num_threads() == before

"""Shared cores and container quotas. Work is counted in CPU time, which a busy machine does not stretch."""

import os

import pytest
from support.child_python import child_output

from quantemu import _kernels
from quantemu._kernels import host

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


@pytest.mark.skipif(not _kernels.HAS_OPENMP, reason="built without OpenMP")
def test_the_worker_rests_while_it_has_no_core_and_returns_afterwards(monkeypatch):
    code = """
        import os, time
        import numpy as np
        import quantemu

        x, cores = np.ones((256, 1024), np.float32), os.sched_getaffinity(0)

        def workers_share(seconds):
            own, total = time.thread_time(), time.process_time()
            while time.thread_time() < own + seconds:
                quantemu.dynamic_mx_quant(x)
            return 1 - (time.thread_time() - own) / (time.process_time() - total)

        def confine(cores):
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), cores)

        quantemu.dynamic_mx_quant(x)
        confine({min(cores)})
        crowded = workers_share(0.6)
        confine(cores)
        print(crowded, any(workers_share(0.05) > 0.01 for _ in range(100)))
    """
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    crowded, returned = child_output(code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1").split()
    assert float(crowded) < 0.25, "a worker that never rests takes half"
    assert returned == "True"


def test_other_libraries_keep_their_wait_policy(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    code = "import os; before = dict(os.environ); import quantemu; print(os.environ == before)"
    assert child_output(code) == "True"


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


QUOTAS = {
    "no cgroups": ("", {}, 16),
    "v1 without a quota": ("3:cpu,cpuacct:/\n", version_1("", -1), 16),
    "v1 in a container": ("4:cpuset:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/\n", version_1("", 250000), 3),
    "v1 on the host": ("1:cpu:/jobs/a:b\n", version_1("", -1) | version_1("jobs/a:b", 50000), 1),
    "v1 with a tighter parent": ("1:cpu:/jobs/a\n", version_1("jobs", 200000) | version_1("jobs/a", 800000), 2),
    "v1 of another controller": ("2:cpuacct:/jobs\n1:cpu:/\n", version_1("jobs", 100000), 16),
    "v2 without a quota": ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
    "v2 in a container": ("0::/\n", {"cpu.max": "400000 100000\n"}, 4),
    "v2 on the host": ("0::/a.slice/b\n", {"a.slice/cpu.max": "150000 100000\n", "a.slice/b/cpu.max": "max 1\n"}, 2),
    "more than the affinity": ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
}


@pytest.mark.parametrize("name", QUOTAS)
def test_a_quota_limits_the_default_threads(tmp_path, monkeypatch, name):
    groups, files, expected = QUOTAS[name]
    for path, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert host.default_threads(tmp_path) == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert host.default_threads(tmp_path) == 5

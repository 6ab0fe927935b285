"""What the operating system says about this process."""

import math
import os
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def is_fork_child() -> bool:
    """Return whether the process was forked before this package was imported, perhaps from a user of OpenMP."""
    fields = _read("/proc/self/stat").rpartition(b")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def default_threads() -> int:
    """Return OMP_NUM_THREADS, or else the CPUs that the process's affinity and container quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(b" ")
    return min(cpus, math.ceil(int(quota) / int(period))) if quota.isdigit() else cpus

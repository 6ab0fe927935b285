"""What the operating system says about this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def is_fork_child() -> bool:
    """Return whether the process was forked before this package was imported, perhaps from a user of OpenMP."""
    fields = _read(Path("/proc/self/stat")).rpartition(b")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the quotas, in whole CPUs, of the process's cgroup and of those above it, in either version of cgroups."""
    for line in os.fsdecode(_read(root / "proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own cgroup as the top one, under a name that only the host has.
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            numbers = b" ".join(_read(mount / folder / file) for file in files).split()
            if len(numbers) == 2 and numbers[0].isdigit():  # no quota reads "max" or "-1"
                yield math.ceil(int(numbers[0]) / int(numbers[1]))


def default_threads(root: Path = Path("/")) -> int:
    """Return OMP_NUM_THREADS, or else the CPUs that the process's affinity and container quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *_cpu_quotas(root)])

"""Measure what the pod has free for one rank: CPUs, memory and /dev/shm.

The loader's limits and the profiler's memory figures come from here.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab.pod import cgroups

# Shares of the memory that the loader has or could have. The rest is left for the job's own peaks.
_WORKERS_SHARE, _BATCHES_SHARE = 0.5, 0.25
_SHM_SHARE = 0.5  # Of /dev/shm, which NCCL uses too.


@dataclass(frozen=True)
class FreeResources:
    """One rank's share of the pod's CPUs, and of the bytes that are free now."""

    cpus: float
    memory: int
    shared_memory: int

    @classmethod
    def measure(cls, root: Path = cgroups.ROOT) -> "FreeResources":
        """Read the pod's limits and use, and divide what is free among its ranks."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        num_ranks = max(1, int(ranks)) if ranks.isdecimal() else 1
        cpus = min([_allowed_cpus(), *map(_cpu_quota, cgroups.folders(root, "cpu"))])
        available = cgroups.read_table(root / "proc/meminfo").get("MemAvailable", 0) * 1024
        memory = min([available, *map(cgroups.free_memory, cgroups.folders(root, "memory"))])
        shared = 0
        with suppress(OSError):
            disk = os.statvfs(root / "dev/shm")
            shared = disk.f_bavail * disk.f_frsize
        return cls(cpus / num_ranks, int(max(0, memory)) // num_ranks, shared // num_ranks)

    def max_workers(self, workers: int, bytes_each: float) -> int:
        """Return how many loader workers fit in all, given that `workers` of them run now."""
        return int(_WORKERS_SHARE * (self.memory / bytes_each + workers))

    def max_samples(self, waiting: int, bytes_each: float) -> int:
        """Return how many samples may be read ahead in all, given that `waiting` are now."""
        in_memory = _BATCHES_SHARE * (self.memory / bytes_each + waiting)
        return int(min(in_memory, _SHM_SHARE * (self.shared_memory / bytes_each + waiting)))


def resident_bytes() -> int:
    """Return this process's resident size, or 0 if that cannot be read."""
    return cgroups.read_table(Path("/proc/self/status")).get("VmRSS", 0) * 1024


def anonymous_bytes() -> int:
    """Return the most that a fork of this process can cost, as either side writes to its pages."""
    return cgroups.read_table(Path("/proc/self/status")).get("RssAnon", 0) * 1024


def private_bytes(pid: int) -> int:
    """Return the memory that ending a process would free, or 0 if that cannot be read."""
    return cgroups.read_table(Path(f"/proc/{pid}/smaps_rollup")).get("Private_Dirty", 0) * 1024


def _allowed_cpus() -> float:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_quota(group: Path) -> float:
    words = cgroups.read(group / "cpu.max").split() or [
        cgroups.read(group / "cpu.cfs_quota_us"),
        cgroups.read(group / "cpu.cfs_period_us"),
    ]
    if len(words) == 2 and all(word.isdecimal() for word in words):
        return int(words[0]) / int(words[1])
    return float("inf")

"""Read this process's control groups, of version 1 or 2. What cannot be read is empty.

The agent counts OOM kills and budgets snapshots with it. The loader measures what is free.
"""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, any of which may hold the limit.

    In a container the mount's top is often the group itself, and the longer paths do not exist.
    """
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            path = Path(name.lstrip("/"))
            yield from (mount / part for part in (path, *path.parents))


def memory_limit(group: Path) -> int | None:
    """Return a cgroup's memory limit in bytes, or None if it has none."""
    limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
    # Version 1 writes "none" as a number near 2**63.
    return int(limit) if limit.isdecimal() and int(limit) < 2**62 else None


def free_memory(group: Path) -> float:
    """Return how many more bytes a cgroup can take, which is infinite if it has no limit."""
    limit = memory_limit(group)
    used = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
    if limit is None or not used.isdecimal():
        return float("inf")
    # The kernel drops these pages before it kills anything. /dev/shm's are not among them.
    stat = read_table(group / "memory.stat")
    cache = sum(stat.get(f"total_{n}", stat.get(n, 0)) for n in ("active_file", "inactive_file"))
    return limit - int(used) + cache


def read_table(path: Path) -> dict[str, int]:
    """Return the "name number" rows of a file such as memory.stat or /proc/meminfo."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def read(path: Path) -> str:
    """Return the text of one of the kernel's files, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

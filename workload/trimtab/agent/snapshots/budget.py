"""How much memory a pod can give to snapshots and never be killed for it. `PartStore` asks."""

from __future__ import annotations

from pathlib import Path

from trimtab.pod import cgroups

# Shares of each limit:
_MARGIN = 0.1  # is left free beside the job's highest use so far
_PRESSURE = 0.04  # with less free, snapshots are dropped


class MemoryBudget:
    """Follows the job's own use of each cgroup that has a limit, and the node's free memory."""

    def __init__(self, root: Path = cgroups.ROOT) -> None:
        self._root = root
        limits = {group: cgroups.memory_limit(group) for group in cgroups.folders(root, "memory")}
        self._peaks = {group: 0 for group, limit in limits.items() if limit}  # without snapshots
        self.room = 0  # for snapshots in all, as of the last measurement
        self.under_pressure = False

    def measure(self, held: int) -> None:
        """Update `room` and `under_pressure`, given the bytes that snapshots take now."""
        node = cgroups.read_table(self._root / "proc/meminfo")
        total, free = (1024 * node.get(name, 0) for name in ("MemTotal", "MemAvailable"))
        rooms, pressed = [free + held - _MARGIN * total], free < _PRESSURE * total
        for group, peak in self._peaks.items():
            if limit := cgroups.memory_limit(group):
                free = int(min(cgroups.free_memory(group), limit))
                self._peaks[group] = peak = max(peak, limit - free - held)
                rooms.append(limit - peak - _MARGIN * limit)
                pressed |= free < _PRESSURE * limit
        self.room, self.under_pressure = int(max(min(rooms), 0)), pressed

    def record_kill(self, held: int) -> None:
        """The kernel has killed for memory, so the job needs more than snapshots had left it."""
        for group, peak in self._peaks.items():
            self._peaks[group] = max(peak, (cgroups.memory_limit(group) or 0) - held)

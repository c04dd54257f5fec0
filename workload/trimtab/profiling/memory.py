"""Predict the largest micro-batch that fits, from the peak so far. It errs on the small side.

All memory above what a worker holds between steps is taken to grow with the micro-batch. On a
GPU the peak is the allocator's. On a CPU it is the resident size, less that before the first step.
"""

from __future__ import annotations

import resource
import time

import torch

from trimtab import devices
from trimtab.data.resources import FreeResources, resident_bytes

_MOST_GROWTH = 16  # times the largest that has run: a small peak says little
_GPU_SHARE = 0.8  # of the free memory; the rest is for fragmentation and for longer samples
_CPU_SHARE = 0.5  # the loader grows into the same memory, and to run out of it is fatal
_ROOM_SECONDS = 20.0  # reading the cgroups takes milliseconds


class MemoryMeter:
    """Tracks the peak memory of a GPU, or else of this process."""

    def __init__(self, device: torch.device) -> None:
        """Make it before the first step."""
        self._device, self._on_gpu = device, devices.is_gpu(device)
        self._peak = 0  # the script may reset the GPU's
        self._resident = 0 if self._on_gpu else resident_bytes()
        self._ceiling, self._ceiling_until = 0, 0.0  # of the resident size

    def largest(self, ran: int) -> int:
        """Return the largest size that should fit, given the largest that `ran`.

        Call between steps.
        """
        base, room = self._measure_gpu() if self._on_gpu else self._measure_cpu()
        if self._peak <= base or room <= 0:
            return ran
        return min(ran + int(ran * room / (self._peak - base)), _MOST_GROWTH * ran)

    def _measure_gpu(self) -> tuple[int, float]:
        stats = devices.module(self._device).memory_stats(self._device)
        self._peak = max(self._peak, stats["allocated_bytes.all.peak"])
        free, _ = devices.module(self._device).mem_get_info(self._device)
        usable = free + stats["reserved_bytes.all.current"]
        return stats["allocated_bytes.all.current"], _GPU_SHARE * (usable - self._peak)

    def _measure_cpu(self) -> tuple[int, float]:
        """malloc keeps what a step has freed, so the base is the size before the first step."""
        if (now := time.monotonic()) >= self._ceiling_until:
            resident = resident_bytes()
            self._peak = max(self._peak, resident, self._resident + 1)
            self._ceiling = resident + FreeResources.measure().memory
            self._ceiling_until = now + _ROOM_SECONDS
        self._peak = max(self._peak, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return self._resident, _CPU_SHARE * (self._ceiling - self._peak)

"""The gradient noise scale, `B_simple` of McCandlish et al. (2018): tr(covariance) / |gradient|².

A mean gradient over weight w has an expected squared norm of `signal + noise / w`. A micro-batch's
and the whole step's give two such equations. The two unknowns are averaged apart, since a single
step's ratio is biased. Each rank uses a micro-batch of its own, so this needs no collective.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from trimtab import devices
from trimtab.profiling.timers import significant

_BUDGET = 0.001  # of the time
_DEVICE_BYTES_PER_SECOND = 200e9  # below any training GPU's
_WINDOW, _FEWEST = 256, 16  # samples
_STEADY = 0.25  # the standard error of each mean, over that mean


class NoiseScaleEstimator:
    """Estimates the noise scale from occasional samples, within a budget of time."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._costs: deque[float] = deque([0.0], maxlen=8)  # seconds, of the latest samples

    def due(self, step: int, step_seconds: float | None) -> bool:
        """Whether to sample this step. Periods are powers of two, so that ranks pay together."""
        if not step_seconds:
            return False
        cost = statistics.median_high(self._costs)
        period = 2 ** math.ceil(math.log2(max(cost / _BUDGET / step_seconds, 1)))
        if step % period:
            return False
        self._costs.append(0.0)
        return True

    def square(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the tensors' squared norm, on their device."""
        began = time.perf_counter()
        square = norms(tensors).double().square().sum()
        queued = sum(each.nbytes for each in tensors) if devices.is_gpu(square.device) else 0
        self._costs[-1] += time.perf_counter() - began + queued / _DEVICE_BYTES_PER_SECOND
        return square

    def add(self, small: float, weight: float, large: float, total: float, samples: int) -> None:
        """Add the squared norms of the mean gradients over `weight` and over the step's `total`."""
        if 0 < weight < total and math.isfinite(small + large):
            noise = (small - large) / (1 / weight - 1 / total)
            self._samples.append((noise * samples / total, large - noise / total))

    def scale(self) -> float | None:
        """Return the noise scale in samples, or None until the estimate is steady."""
        if len(self._samples) < _FEWEST:
            return None
        noise, signal = (_steady_mean(each) for each in zip(*self._samples, strict=True))
        return significant(noise / signal) if noise and signal else None


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's norm, in no set order.

    They are taken one by one, as torch clips, since one long sum in fp32 loses digits.
    """
    found: list[Tensor] = []
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype is dtype]
        found += torch._foreach_norm(alike, 2, torch.promote_types(dtype, torch.float32))
    return torch.stack(found)


def _steady_mean(values: Sequence[float]) -> float | None:
    mean = statistics.fmean(values)
    error = math.hypot(*(each - mean for each in values)) / (len(values) - 1)
    return mean if error < _STEADY * mean else None

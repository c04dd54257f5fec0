"""A simulated device: every matrix product takes as long as it would at a fixed rate.

Ranks that share a few cores speed up when one of them is lost, which no GPUs do. Paced ranks spend
their time asleep, and so do not affect each other.
"""

import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

FLOPS = 1e9
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class Paced(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        began, result = time.monotonic(), operation(*args, **kwargs or {})
        if operation in _PRODUCTS:
            seconds = 2 * result.numel() * len(args[-1]) / FLOPS
            time.sleep(max(began + seconds - time.monotonic(), 0))
        return result

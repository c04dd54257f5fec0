"""Simulated devices, on which work takes as long as it would at a fixed rate.

Ranks that share a few cores speed up when one of them is lost, which no GPUs do. Paced ranks spend
their time asleep, and so do not affect each other.
"""

import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

FLOPS = 1e9
_UPDATE_SHARE = 0.2  # of a step, for the last gradients' reduction and the optimizer
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class Paced(TorchDispatchMode):
    """Paces every matrix product, and so follows a layer that is split anew."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        began, result = time.monotonic(), operation(*args, **kwargs or {})
        if operation in _PRODUCTS:
            seconds = 2 * result.numel() * len(args[-1]) / FLOPS
            time.sleep(max(began + seconds - time.monotonic(), 0))
        return result


def pace_step(
    model: nn.Module, layers: Sequence[nn.Module], optimizer: torch.optim.Optimizer, seconds: float
) -> None:
    """Make it take `seconds` from the start of a forward pass to the end of the update.

    Each layer's passes end at fixed moments, so the real work and the collectives happen within
    that time, as does any work in the background. What a system does between steps adds to it.
    """
    due, layer_seconds = 0.0, (1 - _UPDATE_SHARE) * seconds / len(layers)

    def begin(*_: object) -> None:
        nonlocal due
        due = time.monotonic()

    def spend(duration: float) -> None:
        nonlocal due
        due += duration
        time.sleep(max(due - time.monotonic(), 0))

    def after_forward(_layer: nn.Module, inputs: tuple[Tensor], _output: Tensor) -> None:
        spend(layer_seconds / 3)
        inputs[0].register_hook(lambda _: spend(2 * layer_seconds / 3))

    model.register_forward_pre_hook(begin, prepend=True)
    for layer in layers:
        layer.register_forward_hook(after_forward)
    optimizer.register_step_post_hook(lambda *_: spend(_UPDATE_SHARE * seconds))

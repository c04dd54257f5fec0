"""Time the forward pass, which is all that is a rank's own: its backward pass waits for peers.

Some modules wait in their forward pass too, and hooks leave that out. They are there only while a
pass is timed, so a model that is copied or pickled has none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from trimtab.session.stopwatch import Stopwatch


class ForwardTimer:
    def __init__(self, model: nn.Module, stopwatch: Stopwatch) -> None:
        self._stopwatch, modules = stopwatch, list(model.modules())
        self._broadcasting = [
            each.module
            for each in modules
            if isinstance(each, DistributedDataParallel) and any(True for _ in each.buffers())
        ]
        self._gathering = [each for each in modules if hasattr(each, "set_requires_gradient_sync")]
        self._norms = [each for each in modules if isinstance(each, nn.SyncBatchNorm)]
        self._start, self._stop = _hook(stopwatch.start), _hook(stopwatch.stop)
        self._hooks: list[RemovableHandle] = []

    def start(self) -> None:
        if not self._stopwatch.active:
            return
        hooks = self._hooks
        for module in self._broadcasting:
            hooks.append(module.register_forward_pre_hook(self._start))
        for module in self._gathering:  # on both sides of the hook in which FSDP2 gathers
            hooks.append(module.register_forward_pre_hook(self._stop, prepend=True))
            hooks.append(module.register_forward_pre_hook(self._start))
        for module in self._norms:
            hooks.append(module.register_forward_pre_hook(self._stop))
            hooks.append(module.register_forward_hook(self._start))
        self._stopwatch.start()

    def stop(self) -> None:
        self._stopwatch.stop()
        while self._hooks:
            self._hooks.pop().remove()


def _hook(action: Callable[[], object]) -> Callable[..., None]:
    def hook(*_: Any) -> None:
        if not torch.compiler.is_compiling():  # it must break no graph
            action()

    return hook

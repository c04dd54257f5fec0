"""This worker's copy of the job's state, or its shard of one, and how far it can be trusted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trimtab.elastic.gradients import Gradients
from trimtab.parallel.sharding import Sharding
from trimtab.state import TrainingState


class Replica:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        extras: Mapping[str, Any],
        sharding: Sharding,
    ) -> None:
        self.model, self.sharding, self.device = model, sharding, sharding.device
        self.gradients = Gradients(model, sharding)
        self.state = TrainingState(model, optimizer, extras, sharding.stripes)
        # The Plan in which its step was committed; None while it is dirty or has no state. A step
        # that is done again in another group differs by rounding, so the step alone names no state.
        self.lineage: int | None = None
        self.pristine = True  # still as the script made it
        self._optimizer = optimizer
        self._schedulers = [
            each
            for each in extras.values()
            if isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau)
        ]
        self._buffer_slots = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._kept_buffers: list[Tensor] = []

    @contextlib.contextmanager
    def changing(self, lineage: int) -> Iterator[None]:
        """If the block does not finish, the replica stays dirty, and donates to nobody."""
        self.lineage, self.pristine = None, False
        yield
        self.lineage = lineage

    def release_shards(self) -> None:
        for part in self.sharding.parts:
            part.hold(())

    def confirm(self) -> None:
        """An update counts once the device has done it. This raises, or hangs, if it cannot."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def update(self, plan: int, used: Sequence[bool], factor: float) -> None:
        with self.changing(plan):
            self.gradients.publish(used, factor)
            self._optimizer.step()
            for scheduler in self._schedulers:
                scheduler.step()
            self.state.step += 1

    def keep_buffers(self) -> None:
        """A forward pass may change buffers, and one that is not committed must leave no trace."""
        self._kept_buffers = [getattr(module, name).clone() for module, name in self._buffer_slots]

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for (module, name), kept in zip(self._buffer_slots, self._kept_buffers, strict=True):
            getattr(module, name).copy_(kept)

"""This worker's copy of the job's state, or its shard of one, and how far it can be trusted.

`join` makes it, `ElasticManager` updates it, and `state_sync` replaces it with a better one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trimtab import devices
from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.data.cursor import Cursor
from trimtab.data.streams.provider import Streams
from trimtab.errors import Fatal
from trimtab.loops.elastic.rollback import Rollback
from trimtab.parallel.data.buffers import BufferSync
from trimtab.parallel.data.gradients import GradientReducer
from trimtab.parallel.tensor.sharding import Sharding
from trimtab.state.schedulers import Schedulers
from trimtab.state.training_state import TrainingState


class Replica:
    """The model, the optimizers and `state=` on one worker, and where they are saved."""

    def __init__(
        self,
        sharding: Sharding,
        extras: Mapping[str, Any],
        cursor: Cursor,
        streams: Streams | None = None,
    ) -> None:
        model, optimizers = sharding.model, list(sharding.optimizers)
        self.model, self.sharding, self.device = model, sharding, sharding.device
        self.gradients = GradientReducer(sharding)
        self.state = TrainingState(model, optimizers, extras, sharding.stripes, cursor=cursor)
        self.streams = streams
        if streams:
            streams.follow(lambda: self.state.cursor)
            self.state.local.append(streams)
        # The Plan in which its step was committed; None while it is dirty or has no state. A step
        # that is done again in another group differs by rounding, so the step alone names no state.
        self.generation: int | None = None
        self.pristine = True  # still as the script made it
        self.checkpoints: Checkpointer | None = None  # `join` sets it, if the run has a folder
        self.schedulers, shards = Schedulers(extras), sharding.stripes()
        self.rollback = Rollback(
            {name: each for name, each in model.named_parameters() if each not in shards},
            self.state.optimizers,
            {name: each for name, each in extras.items() if name not in self.schedulers.members},
        )
        self.buffers = BufferSync(model)

    @contextlib.contextmanager
    def changing(self, generation: int) -> Iterator[None]:
        """Mark the state as dirty during a change. If that fails, no peer will copy this state."""
        self.generation, self.pristine = None, False
        try:
            yield
        finally:
            self.rollback.forget()
        self.schedulers.mark()
        self.generation = generation

    def confirm(self) -> None:
        """Wait until the device has done the last update. This raises, or hangs, if it cannot."""
        if devices.is_gpu(self.device):
            devices.module(self.device).synchronize(self.device)

    def update(self, plan: int, skip: bool) -> None:
        """End a step, whose gradients are in `.grad`. With `skip`, only the schedule moves on."""
        self.rollback.learn()
        with self.changing(plan):
            self.buffers.apply_broadcast()
            if not skip:
                self.state.optimizers.step()
            self.schedulers.step()
            self.state.advance()

    def watching_optimizers(self) -> contextlib.AbstractContextManager[object]:
        """Refuse an optimizer's step that would be a second one, or would treat shards as whole."""

        def check(optimizer: Optimizer, *_: Any) -> None:
            if self.generation is None:  # in `update`
                return
            if optimizer in self.state.optimizers:
                raise Fatal("step.commit() steps the optimizer: remove the script's own call")
            if self.sharding.is_stepped_by(optimizer):
                raise Fatal(
                    f"this {type(optimizer).__name__} has sharded weights, and would step each "
                    "shard as if it were whole: pass join() a list of all the optimizers"
                )

        return register_optimizer_step_pre_hook(check)

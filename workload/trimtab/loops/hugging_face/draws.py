"""Give dropout, at any size, the random numbers that it has at the job's full size.

Under the plain Trainer, a rank's micro-batches draw one after another from that rank's generators.
So they move together: a rank *hosts* some of the full size's ranks, and keeps the generators of
each. The first one's stay in place between passes, for whatever else draws. `TrainerLoop` switches
between them around each micro-batch.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from trimtab import devices
from trimtab.data import generators
from trimtab.loops.hugging_face.attributes import stock_trainer
from trimtab.patching import replaced, wrapped


def draw_loader_seed() -> None:
    """Draw one number, as a DataLoader does each time that it is iterated."""
    torch.empty((), dtype=torch.int64).random_()


class RankGenerators:
    """The generator states of the full-size ranks that this rank hosts."""

    def __init__(self, trainer: Any, hosted: range, world: int) -> None:
        """`world` is the full size."""
        self._trainer, self.hosted, self._world = trainer, hosted, world
        self._device = trainer.args.device
        self._states: dict[int | None, dict[str, Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Have the Trainer save, load and advance the generators of all hosted ranks."""

        def evaluate(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            self.follow_loader()
            return original(*arguments, **named)

        with (
            replaced(self._trainer, _save_rng_state=self._save, _load_rng_state=self._load),
            wrapped(self._trainer, evaluation_loop=evaluate),
        ):
            yield

    def begin(self) -> None:
        """Start all hosted ranks from the current state, since the Trainer seeds them alike."""
        self._states = {rank: generators.states(self._device) for rank in self.hosted[1:]}

    @contextlib.contextmanager
    def of(self, rank: int | None) -> Iterator[None]:
        """Draw as that rank would. With None, for a pass that has no weight, leave no trace."""
        if rank in self.hosted[:1]:
            yield
            return
        first = generators.states(self._device)
        generators.restore(self._states.get(rank, first), self._device)
        try:
            yield
        finally:
            self._states[rank] = generators.states(self._device)
            generators.restore(first, self._device)

    def follow_loader(self) -> None:
        """Draw a loader's seed for the other hosted ranks, as their own DataLoaders would."""
        for rank in self.hosted[1:]:
            with self.of(rank):
                draw_loader_seed()

    def _save(self, folder: str) -> None:
        """Save the states in the files that the plain Trainer writes at full size."""
        for rank in self.hosted:
            with self.of(rank):
                if devices.is_gpu(self._device):  # the file has a state for each of the pod's GPUs
                    _copy_state(self._device, _gpu_of(rank))
                self._call_as_rank(rank, "_save_rng_state", folder)

    def _load(self, folder: str | None) -> None:
        for rank in self.hosted:
            with self.of(rank):
                self._call_as_rank(rank, "_load_rng_state", folder)
                if devices.is_gpu(self._device):
                    _copy_state(_gpu_of(rank), self._device)

    def _call_as_rank(self, rank: int, method: str, folder: str | None) -> None:
        mode = self._trainer.args.parallel_mode
        args = SimpleNamespace(world_size=self._world, process_index=rank, parallel_mode=mode)
        stock = getattr(stock_trainer(), method)
        stock(SimpleNamespace(args=args), folder)


def _gpu_of(rank: int) -> torch.device:
    gpus = devices.gpus()
    return gpus[rank % int(os.environ.get("LOCAL_WORLD_SIZE", 1)) % len(gpus)]


def _copy_state(source: torch.device, target: torch.device) -> None:
    devices.generator(target).set_state(devices.generator(source).get_state())

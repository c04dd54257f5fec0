"""Stand in for the Trainer's DataLoader, so that each step has the same samples at any size.

Accelerate cuts a shuffled epoch into micro-batches and deals them round the ranks. It fills the
last round from the epoch's start, and the last step has only the rounds that are left. `Epochs`
copies those rules, and the tests hold it against the original. `TrainerLoader` then loads this
rank's share, and gives each micro-batch the weight that it would have had.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from trimtab.data.loader import Loader
from trimtab.data.sampler import even_shares, spans
from trimtab.loops.hugging_face.draws import RankGenerators, draw_loader_seed
from trimtab.loops.hugging_face.folders import DataOrder
from trimtab.loops.hugging_face.overrides import loss_scaled_for
from trimtab.loops.hugging_face.trial import without_labels
from trimtab.patching import wrapped
from trimtab.runtime.default_group import DefaultGroup


class RankShare(NamedTuple):
    """A rank's part in a step."""

    offset: int
    sizes: list[int]
    passes: int  # the same on all ranks, so some may lack a micro-batch


@dataclass(frozen=True)
class Epochs(DataOrder):
    """The plain Trainer's steps at full size. A step's samples lie in the order of their ranks."""

    length: int
    drop_last: bool = False

    @property
    def samples(self) -> int:
        """The samples in an epoch, with those that fill its last round."""
        full = self.batch * self.world
        if self.drop_last:
            return self.length // full * full
        return self.length if self.world == 1 else -(-self.length // full) * full

    @property
    def steps(self) -> int:
        """The steps in an epoch."""
        return -(-self.samples // self.global_batch_size)

    def size(self, step: int) -> int:
        """Return the samples in a step, which counts from the start of training."""
        before = step % self.steps * self.global_batch_size
        return min(self.global_batch_size, self.samples - before)

    def rounds(self, step: int) -> int:
        """Return the number of micro-batches that each rank would have in a step."""
        return -(-self.size(step) // (self.batch * self.world))

    def index(self, step: int, offset: int) -> int:
        """Return a sample's index in the dataset. Offsets wrap round, since workers fetch ahead."""
        epoch, within = divmod(step, self.steps)
        rank, rest = divmod(offset % self.size(step), self.rounds(step) * self.batch)
        turn, sample = divmod(rest, self.batch)
        place = within * self.global_batch_size + (turn * self.world + rank) * self.batch + sample
        place %= self.length
        return place if self.seed is None else int(_shuffled(self.length, self.seed + epoch)[place])

    def hosted(self, rank: int, world: int) -> range:
        """Return the full-size ranks whose micro-batches one rank of a smaller job takes."""
        return spans(0, even_shares(self.world, world))[rank]

    def share(
        self, step: int, rank: int, world: int, micro_batch_size: int, by_rank: bool = False
    ) -> RankShare:
        """Return a rank's part in a step.

        At the script's own size, micro-batches keep their samples and only change hands. If
        `by_rank`, those that one rank would have had stay together.
        """
        size, rounds = self.size(step), self.rounds(step)
        if micro_batch_size == self.batch:
            counts = even_shares(rounds * self.world, world)
            if by_rank:
                counts = [rounds * each for each in even_shares(self.world, world)]
            offset = sum(counts[:rank]) * self.batch
            starts = range(offset, offset + counts[rank] * self.batch, self.batch)
            return RankShare(offset, [min(self.batch, size - start) for start in starts], counts[0])
        sizes = even_shares(size, world)
        passes = -(-sizes[0] // micro_batch_size)
        own = even_shares(sizes[rank], min(passes, sizes[rank])) if sizes[rank] else []
        return RankShare(sum(sizes[:rank]), own, passes)


@functools.lru_cache(maxsize=2)
def _shuffled(length: int, seed: int) -> torch.Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), device="cpu")


@dataclass(frozen=True)
class StepOrderDataset:
    """The samples of all steps, one global batch after another, for a loader to read in order."""

    dataset: Any
    epochs: Epochs

    def __len__(self) -> int:
        return 2**62

    def __getitem__(self, position: int) -> Any:
        return self.dataset[self.epochs.index(*divmod(position, self.epochs.global_batch_size))]


class LossWeight(NamedTuple):
    """How a micro-batch counts in a step that is not cut as the script asked."""

    items: Any  # num_items_in_batch
    factor: float  # for its loss
    home: int | None  # the rank that has its first sample at full size; None for padding
    ranks: int  # how many have a micro-batch in this pass; the last ranks pad


@dataclass(eq=False, repr=False)
class TrainerLoader:
    """As much of a DataLoader as the Trainer uses."""

    dataset: Any
    loader: Loader
    epochs: Epochs
    peers: DefaultGroup
    micro_batch_size: int  # the most; it may exceed a rank's share
    draws: RankGenerators | None  # where micro-batches have changed hands, and take random numbers

    def __post_init__(self) -> None:
        epochs, world = self.epochs, self.peers.world
        self.batch_size = min(self.micro_batch_size, -(-epochs.global_batch_size // world))
        self.accumulation = self.share(0).passes
        self.reshaped = (self.micro_batch_size, world) != (epochs.batch, epochs.world)
        self.step = 0  # whose micro-batches were read last
        self._epoch = self._skipped = 0

    def share(self, step: int, rank: int | None = None) -> RankShare:
        rank, world = self.peers.rank if rank is None else rank, self.peers.world
        return self.epochs.share(step, rank, world, self.micro_batch_size, bool(self.draws))

    def samples(self) -> int:
        """Return how many samples this rank computed on in its last step, padding included."""
        _, sizes, passes = self.share(self.step)
        return sum(sizes) + (passes - len(sizes)) * (sizes or [1])[-1]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skip(self, micro_batches: int) -> TrainerLoader:
        """Skip so many micro-batches, in the next epoch only."""
        self._skipped = micro_batches // self.accumulation
        return self

    def __len__(self) -> int:
        last = self.epochs.steps - 1
        return last * self.accumulation + self.share(last).passes

    def __iter__(self) -> Iterator[Any]:
        draw_loader_seed()  # dropout draws next
        if self.draws:
            self.draws.follow_loader()
        first, skipped, self._skipped = self._epoch * self.epochs.steps, self._skipped, 0
        return self._read(range(first + skipped, first + self.epochs.steps))

    def _read(self, steps: range) -> Iterator[Any]:
        for step in steps:
            self.step, share = step, self.share(step)
            position = step * self.loader.global_batch_size
            own = spans(share.offset, share.sizes) or [range(1)]
            for batch in self.loader.read(position, own):
                yield batch
            for _ in range(share.passes - len(own)):  # padding, which gets no weight
                yield copy.copy(batch)

    def weigh(
        self, batches: list[Any], count: Callable[[list[Any]], Any], averaged: bool
    ) -> list[LossWeight]:
        """Return the weight of each micro-batch of a reshaped step.

        `count` is the Trainer's count of items. If `averaged`, it counts over all ranks. Each loss
        is computed as at full size, so DDP's mean must become one over that. Every rank calls this.
        """
        epochs, share = self.epochs, self.share(self.step)
        real = batches[: len(share.sizes)]
        total = count(real or [without_labels(batches[0])])
        per_rank = epochs.rounds(self.step) * epochs.batch
        homes = [span.start // per_rank for span in spans(share.offset, share.sizes)]
        items = [total] * len(real)
        if total is not None and not averaged:
            # Each is divided by the items of the rank that would have had it.
            totals = [0.0] * epochs.world
            for home, batch in zip(homes, real, strict=True):
                totals[home] += float(count([batch]))
            totals = self.peers.all_reduce(totals)
            items = [total.new_tensor(totals[home]) for home in homes]
            total = total.new_tensor(sum(totals))
        factor = self.peers.world / epochs.world
        passes: list[tuple[Any, float, int | None]]
        passes = [(each, factor, home) for each, home in zip(items, homes, strict=True)]
        passes += [(total, 0.0, None)] * (len(batches) - len(real))
        counts = [len(self.share(self.step, rank).sizes) for rank in range(self.peers.world)]
        return [
            LossWeight(*each, sum(n > turn for n in counts)) for turn, each in enumerate(passes)
        ]

    @contextlib.contextmanager
    def as_at_full_size(self, trainer: Any, weight: LossWeight) -> Iterator[None]:
        """Give a pass of a reshaped step the full size's numbers, and keep padding from metrics."""

        def drop_padding(gathered: torch.Tensor) -> torch.Tensor:
            return gathered[: len(gathered) // self.peers.world * weight.ranks]

        def gather(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            gathered = original(*arguments, **named)
            padded = weight.ranks < self.peers.world
            return tree_map_only(torch.Tensor, drop_padding, gathered) if padded else gathered

        trainer.current_gradient_accumulation_steps = self.epochs.rounds(self.step)
        with (
            loss_scaled_for(trainer, self.epochs.world),
            wrapped(trainer.accelerator, gather_for_metrics=gather),
            self.draws.of(weight.home) if self.draws else contextlib.nullcontext(),
        ):
            yield

"""The settings that the operator tunes in a running loop, and how they divide a step.

At each step boundary rank 0 proposes the settings of its Plan, and any rank may object to one. All
ranks adopt the sum of the proposals, and apply it before their next step.

A new Elastic group agrees on the settings in its state sync, and a Managed worker waits for its
first Plan, so settings survive faults and restarts. A knob without a value keeps the script's own.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from trimtab.data import sampler
from trimtab.data.loader import Loader
from trimtab.profiling.flops import batch_norms
from trimtab.profiling.memory import MemoryMeter
from trimtab.profiling.noise import NoiseScaleEstimator
from trimtab.protocol import Knobs
from trimtab.protocol.tuning import Profile, Settings
from trimtab.state.training_state import TrainingState

log = logging.getLogger(__name__)

_MICRO_BATCH, _CHECKPOINTING = "micro_batch_size", "activation_checkpointing"
_MINIMUM = {"loader_workers": 0, "prefetch": 1, _MICRO_BATCH: 1, _CHECKPOINTING: 0, "bucket_mib": 1}


class SettingsProposal(NamedTuple):
    """Settings as numbers, so that rank 0's can travel in a sum to which the others add zeros."""

    revision: float = 0
    # Each of these is the setting plus one, or 0 for None:
    loader_workers: float = 0
    prefetch: float = 0
    micro_batch_size: float = 0
    activation_checkpointing: float = 0
    bucket_mib: float = 0
    # Flags:
    loader_copies: float = 0
    independent_samples: float = 0
    against_micro_batch: float = 0  # from any rank
    against_checkpointing: float = 0  # from any rank

    @classmethod
    def encode(cls, knobs: Knobs) -> SettingsProposal:
        """Return the proposal of a Plan's knobs. An impossible value is sent as None."""
        numbers = {}
        for name, minimum in _MINIMUM.items():
            value = getattr(knobs.settings, name)
            numbers[name] = 0 if value is None or value < minimum else value + 1
        return cls(knobs.settings.revision, loader_copies=knobs.loader_copies, **numbers)

    def decode(self) -> Settings:
        """Return the settings, without those that a rank objects to."""
        numbers = self._asdict()
        values: dict[str, Any] = {key: int(numbers[key]) - 1 for key in _MINIMUM if numbers[key]}
        if self.against_micro_batch:
            values[_MICRO_BATCH] = None
        if (on := values.get(_CHECKPOINTING)) is not None:
            values[_CHECKPOINTING] = None if self.against_checkpointing else bool(on)
        return Settings(int(self.revision), **values)


class AgreedSettings(NamedTuple):
    """What the ranks have agreed to run with."""

    settings: Settings = Settings()
    loader_copies: bool = False  # as in `Knobs`
    independent_samples: bool = False  # micro-batches may be cut anew, sample by sample


class SettingsExchange:
    """Proposes settings, and holds the agreed ones until the loop applies them."""

    def __init__(self) -> None:
        self.applied = self.agreed = AgreedSettings()
        self._loader: Loader | None = None

    def attach(self, loader: Loader) -> None:
        """Have `apply` retune a loader. Its present settings are taken as the script's own."""
        self._loader, self._workers, self._prefetch = loader, loader.workers, loader.prefetch

    @property
    def pending(self) -> bool:
        """Whether `apply` has something to change."""
        return self.agreed != self.applied

    def propose(self, knobs: Knobs | None) -> SettingsProposal:
        """Return this rank's term of the sum. All ranks but rank 0 pass None."""
        return SettingsProposal.encode(knobs) if knobs else SettingsProposal()

    def adopt(self, sums: SettingsProposal) -> None:
        """Take the sum of all ranks' proposals as the agreed settings."""
        independent = bool(sums.independent_samples) and not sums.against_micro_batch
        self.agreed = AgreedSettings(sums.decode(), bool(sums.loader_copies), independent)

    def apply(self) -> bool:
        """Switch to the agreed settings, between steps. Return whether they are new."""
        changed, self.applied = self.pending, self.agreed
        if changed and self._loader is not None:
            settings, copies = self.applied.settings, self.applied.loader_copies
            workers = self._workers if settings.loader_workers is None else settings.loader_workers
            self._loader.retune(workers, settings.prefetch or self._prefetch, copies)
        return changed


class TunableSettings(SettingsExchange):
    """The settings of a loop that loads its own data: the Elastic or the Managed one.

    A rank objects to a new micro-batch size once it sees that the size affects the result.
    """

    def __init__(
        self, model: nn.Module, loader: Loader, state: TrainingState, independent_samples: bool
    ) -> None:
        """`independent_samples` is the script's word that its samples do not affect each other."""
        super().__init__()
        self.loader, self.noise = loader, NoiseScaleEstimator()
        self.largest_share: Callable[[], int] = lambda: loader.global_batch_size  # of any replica
        self.state, self._declared_independent = state, independent_samples
        self.attach(loader)
        self._batch_norms, self._memory = batch_norms(model), MemoryMeter(loader.device)
        # This rank's objections. They are permanent, and spread to all ranks.
        self._coupled = self._against_checkpointing = False
        self._unweighted = False  # its samples are ragged, and its loss has no weight
        self._largest_run = 0  # samples in the largest micro-batch that has run

    @property
    def micro_batch_size(self) -> int:
        """The most samples that a micro-batch has now."""
        return self.size_under(self.applied)

    def size_under(self, agreed: AgreedSettings) -> int:
        """Return the tuned micro-batch size, else the script's, else a full-size job's share."""
        cursor = self.state.cursor
        size = agreed.settings.micro_batch_size or cursor.micro_batch_size
        return size or math.ceil(cursor.global_batch_size / cursor.replicas)

    def whole_micro_batches(self, agreed: AgreedSettings) -> list[list[range]]:
        """Return the micro-batches of each replica at full size, as spans of the global batch."""
        cursor = self.state.cursor
        return _cut(cursor.global_batch_size, cursor.replicas, self.size_under(agreed))

    def count_whole(self) -> int:
        """Return the number of a step's micro-batches, or 0 if they may be cut anew."""
        if self.loader.streams:  # a stream's micro-batches move as one
            return self.state.cursor.replicas
        if self.applied.independent_samples:
            return 0
        return sum(map(len, self.whole_micro_batches(self.applied)))

    def keep_micro_batches(self) -> None:
        """Object to a new micro-batch size, as a pipeline must: its buffers keep their shapes."""
        self._coupled = True

    def check_batch_norms(self) -> None:
        """Object to a new micro-batch size if a batch norm layer is training."""
        self._coupled |= any(each.training for each in self._batch_norms)

    def check_unweighted_loss(self, remedy: str) -> None:
        """The script gave its loss no weight, so a mean over tokens would depend on the cuts."""
        if self.loader.ragged and not self._unweighted:
            self._unweighted = self._coupled = True
            if sum(map(len, self.whole_micro_batches(self.applied))) > 1:
                log.warning(
                    "Samples differ in their numbers of labels, and the loss has no weight. It is "
                    "a mean of the micro-batches' means, as under DDP. For the mean over all "
                    "labels, give their number as %s",
                    remedy,
                )

    def propose(self, knobs: Knobs | None) -> SettingsProposal:
        self.check_batch_norms()
        self._coupled |= bool(self.loader.collates_randomly)
        independent = bool(knobs and (knobs.independent_samples or self._declared_independent))
        proposal = super().propose(knobs)
        return proposal._replace(
            independent_samples=independent,
            against_micro_batch=self._coupled,
            against_checkpointing=self._against_checkpointing,
        )

    def adopt(self, sums: SettingsProposal) -> None:
        # The cursor remembers, so that the first step after a restart is cut like the others.
        if sums.against_micro_batch and not self.state.cursor.coupled:
            self.state.cursor = dataclasses.replace(self.state.cursor, coupled=True)
        self._coupled |= self.state.cursor.coupled
        self._against_checkpointing |= bool(sums.against_checkpointing)
        super().adopt(sums._replace(against_micro_batch=self.state.cursor.coupled))

    def record_step(self, micro_batch_size: int) -> None:
        """Record that a step has ended whose largest micro-batch had this size."""
        self._largest_run = max(self._largest_run, micro_batch_size)

    def is_untried(self, micro_batch_size: int) -> bool:
        """Whether steps have run, and all their micro-batches were smaller than this."""
        return 0 < self._largest_run < micro_batch_size

    def profile(self) -> Profile:
        """Return what the loop knows of the Profile. The profiler adds the timings."""
        loader, share, ran = self.loader, self.largest_share(), self._largest_run
        size, revision = min(self.micro_batch_size, share), self.applied.settings.revision
        return Profile(
            Settings(revision, loader.workers, loader.prefetch, None if self._coupled else size),
            loading=loader.loading(share),
            global_batch_size=loader.global_batch_size,
            share=share,
            largest_micro_batch=self._memory.largest(ran) if ran else size,
            noise_scale=self.noise.scale(),
            independent_samples=self.applied.independent_samples and not self._coupled,
            # The operator deals these out to ranks, and in `manage` each may occupy several.
            micro_batches=self.count_whole() * self.state.layout.width,
            unweighted=self._unweighted,
        )


@functools.lru_cache(maxsize=4)
def _cut(samples: int, replicas: int, size: int) -> list[list[range]]:
    shares = sampler.replica_spans(samples, replicas)
    return [sampler.micro_batch_spans(share, size) for share in shares]

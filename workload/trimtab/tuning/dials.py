"""The knobs that both loops have, and how their ranks agree on settings.

In a collective that the loop makes anyway, rank 0 proposes its Plan's settings, and any rank may
object to a knob. Every rank adopts the sums, and applies them before its next step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from torch import nn

from trimtab.data.loader import Loader
from trimtab.protocol.tuning import Profile, Settings
from trimtab.tuning import numbers
from trimtab.tuning.memory import Memory
from trimtab.tuning.model import batch_norms
from trimtab.tuning.noise import Noise

MICRO_BATCH, RECOMPUTATION = _OBJECTIONABLE = "micro_batch_size", "activation_checkpointing"


class Dials:
    def __init__(self, model: nn.Module, loader: Loader, micro_batch_size: int | None) -> None:
        self.loader, self.noise = loader, Noise()
        self.settings = self.agreed = Settings()  # those applied, and those to apply next
        self.share: Callable[[], int] = lambda: loader.global_batch_size  # the largest replica's
        self.own_micro_batch = micro_batch_size or loader.global_batch_size  # the script's
        self._own_loader = loader.workers, loader.prefetch
        self._norms, self._memory = batch_norms(model), Memory(loader.device)
        self._objections: set[str] = set()  # for good, and all ranks take them over
        self._largest_run = 0

    @property
    def micro_batch_size(self) -> int:
        return self.settings.micro_batch_size or self.own_micro_batch

    def watch_norms(self) -> None:
        if any(each.training for each in self._norms):
            self._objections.add(MICRO_BATCH)

    def weigh_by_samples(self) -> None:
        """The script has given a loss no weight. A mean over tokens then depends on the cuts."""
        if self.loader.ragged:
            self._objections.add(MICRO_BATCH)

    def propose(self, settings: Settings | None) -> list[int]:
        """This rank's terms of the sums. All ranks but one pass None."""
        self.watch_norms()
        if self.loader.collates_randomly:
            self._objections.add(MICRO_BATCH)
        return [*numbers.encode(settings), *(name in self._objections for name in _OBJECTIONABLE)]

    def adopt(self, sums: Sequence[float]) -> None:
        agreed, counts = numbers.decode(sums[: numbers.COUNT]), sums[numbers.COUNT :]
        for name, count in zip(_OBJECTIONABLE, counts, strict=True):
            if count:
                self._objections.add(name)
                agreed = dataclasses.replace(agreed, **{name: None})  # type: ignore[arg-type]
        self.agreed = agreed

    def apply(self) -> bool:
        """Between steps. Returns whether the settings are new."""
        if self.agreed == self.settings:
            return False
        self.settings = new = self.agreed
        workers, prefetch = self._own_loader
        workers = workers if new.loader_workers is None else new.loader_workers
        self.loader.retune(workers, new.prefetch or prefetch)
        return True

    def ran(self, micro_batch_size: int) -> None:
        """A step has ended whose largest micro-batch had this size."""
        self._largest_run = max(self._largest_run, micro_batch_size)

    def grows(self, micro_batch_size: int) -> bool:
        return 0 < self._largest_run < micro_batch_size

    def describe(self) -> Profile:
        loader, share = self.loader, self.share()
        size = min(self.micro_batch_size, share)
        turnable = None if MICRO_BATCH in self._objections else size
        ran = self._largest_run
        return Profile(
            Settings(self.settings.revision, loader.workers, loader.prefetch, turnable),
            loading=loader.loading(share),
            global_batch_size=loader.global_batch_size,
            share=share,
            largest_micro_batch=self._memory.largest(ran) if ran else size,
            noise_scale=self.noise.scale(),
        )

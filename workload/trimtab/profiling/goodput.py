"""A worker's running totals for the goodput ledger. Its agent accounts for all that they leave out.

The training thread writes; the session's thread reads.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from trimtab import devices
from trimtab.protocol.ledger import Spent

_LARGEST_LOSS = 1e9  # so that their sum fits in a message


class GoodputMeter:
    """Books the `Profiler`'s seconds under the ledger's categories, and sums the losses."""

    def __init__(self) -> None:
        self._totals = dict(vars(Spent()))
        self._until = 0.0
        self._first: tuple[float, bool] | None = None  # its seconds, and whether it was redone
        self._last_seconds: float | None = None
        self._loss: Tensor | float | None = None
        self._in_transit: tuple[Tensor, Any] | None = None  # a loss, and the event after its copy

    def read(self) -> tuple[Spent, float]:
        """Return the totals, and the time up to which they will not change."""
        until = self._until  # first, so that a step is never taken for a gap
        return Spent(**self._totals), until

    def add(self, name: str, seconds: float) -> None:
        self._totals[name] += seconds

    def add_loss(self, loss: Tensor | float) -> None:
        """Add a term of this step's loss. The mean over the ranks is the job's loss."""
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        self._loss = loss if self._loss is None else self._loss + loss

    def give_up(self, seconds: float) -> None:
        """Book a failed try. What it took beyond a whole step was a wait for recovery."""
        self.add("redone_work", min(seconds, self._last_seconds or 0.0))

    def step(
        self, now: float, seconds: float, data: float, network: float, samples: int, redone: bool
    ) -> None:
        """Book a step that took `seconds`, of which `data` and `network` are fractions."""
        self._totals["samples"] += 0 if redone else samples
        self._count_loss()
        if self._last_seconds is None:  # it may have compiled, and counts for no more than the next
            self._first, self._last_seconds = (seconds, redone), seconds
            return
        if first := self._first:
            self._book(min(first[0], seconds), data, network, first[1])
        self._book(seconds, data, network, redone)
        self._first, self._last_seconds, self._until = None, seconds, now

    def _book(self, seconds: float, data: float, network: float, redone: bool) -> None:
        if redone:
            self._totals["redone_work"] += seconds
        else:
            self._totals["data_wait"] += seconds * data
            self._totals["exposed_communication"] += seconds * network
            self._totals["productive"] += seconds * (1 - data - network)

    def _count_loss(self) -> None:
        """Count the step's loss.

        A GPU's counts once it has arrived, and others are skipped meanwhile.
        """
        loss, self._loss = self._loss, None
        if isinstance(loss, Tensor) and devices.is_gpu(loss.device):
            loss = self._fetch(loss)
        if isinstance(loss, Tensor):
            loss = loss.item() if loss.is_cpu and loss.numel() == 1 else None
        if loss is not None and abs(loss) < _LARGEST_LOSS:
            self._totals["loss"] += loss
            self._totals["losses"] += 1

    def _fetch(self, loss: Tensor) -> Tensor | None:
        arrived, event = self._in_transit or (None, None)
        if devices.is_capturing(loss.device) or (event and not event.query()):
            return None
        self._in_transit = devices.copy_to_host(loss)
        return arrived

"""One try at one step: the object that the script's loop works with."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from trimtab.comm.group import Interrupted
from trimtab.data import order
from trimtab.data.loader import Loader
from trimtab.elastic.dials import ElasticDials
from trimtab.elastic.member import Member
from trimtab.elastic.replica import Replica
from trimtab.parallel.lockstep import Purpose
from trimtab.tuning.profiler import Activity

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_DISCORD = (
    "the workers of one replica computed different losses. They must read the same data, and the "
    "loss must use no split layer's weight directly, and no random numbers but torch's"
)


class _Redo(BaseException):
    """All ranks have agreed to try this step again, in the same group."""


@dataclass
class Workshop:
    """What every step works with, and what one try leaves for the next."""

    replica: Replica
    member: Member
    loader: Loader
    global_batch_size: int
    dials: ElasticDials
    suspect_step: int | None = None


class Step:
    """Use it as `with step:`. After a fault in that block, the same step is offered again."""

    number: int
    """Counted from 0."""
    committed: bool = False
    loss: float = math.nan
    """The weighted mean over the global batch, once committed."""
    grad_norm: float = math.nan
    """Before clipping, once committed."""

    def __init__(self, workshop: Workshop) -> None:
        self.number = workshop.replica.state.step
        self._shop, self._group = workshop, workshop.member.group
        self._share = workshop.member.share
        self._sizes: list[int] = []
        self._passes = contextlib.ExitStack()  # what holds until the last backward pass has ended
        self._profiler = workshop.member.profiler
        self._probe: tuple[list[Tensor], float] | None = None  # of the noise: squares, and weight
        self._began = 0.0
        self._doom: BaseException | None = None
        self._taken = 0
        self._unweighed: int | None = None  # the size of a micro-batch that awaits `backward`
        self._weight = 0.0
        self._loss: Tensor | float = 0.0
        self._entered = self._open = self._voted = False

    def __enter__(self) -> Step:
        if self._entered:
            raise RuntimeError("a step can be entered only once")
        self._entered = self._open = True
        self._shop.replica.keep_buffers()
        self._shop.replica.gradients.begin(self._group)
        try:
            self._sizes = order.split(len(self._share), self._agree_on_micro_batch())
        except (Interrupted, _Redo) as cause:  # only `__exit__` can swallow it
            self._doom = cause
        self._passes.enter_context(self._shop.dials.during_step())
        self._began = time.monotonic()
        return self

    def micro_batches(self) -> Iterator[Any]:
        """This replica's share of the global batch, collated, on the model's device."""
        self._require_open("micro_batches")
        if self._taken:
            raise RuntimeError("micro_batches() can be read only once in a step")
        batches = self._shop.loader.read(
            self.number * self._shop.global_batch_size, order.spans(self._share.start, self._sizes)
        )
        for batch in self._profiler.loading(batches):
            self._group.check()
            self._require_weighed()
            self._taken, self._unweighed = self._taken + 1, batch.size
            self._profiler.enter(Activity.COMPUTE)
            yield batch.data

    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None) -> None:
        """Take the gradient of the current micro-batch's mean loss.

        `weight` is the number of terms in that mean: by default its samples, and for a masked
        loss its tokens.
        """
        self._require_open("backward")
        if self._unweighed is None:
            raise RuntimeError("call backward() once for each micro-batch; add its losses up first")
        if weight is None:
            self._shop.dials.weigh_by_samples()
        weight, self._unweighed = float(self._unweighed if weight is None else weight), None
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be a finite number, 0 or more, not {weight}")
        if loss.numel() != 1:
            raise ValueError(
                f"backward() takes the micro-batch's mean loss, not {tuple(loss.shape)}"
            )
        self._group.check()
        if weight:  # else every label is masked, and the mean is NaN
            # The total weight is known only after the vote. This is it, unless weights are given.
            width = len(self._shop.replica.sharding.lockstep.ranks) or 1
            scaled = loss * (weight / self._shop.global_batch_size / width)
            self._profiler.inspect(loss)
            square = self._shop.dials.noise.square if self._samples_noise() else None
            last = self._taken == len(self._sizes)
            if squares := self._shop.replica.gradients.backward(scaled, last, square):
                self._probe = squares, weight
            self._weight += weight
            self._loss = self._loss + loss.detach().double().reshape(()) * weight
        self._profiler.enter(Activity.OTHER)

    def commit(self, *, max_grad_norm: float | None = None) -> None:
        """Agree on the step with all workers, clip, and step the optimizer and its schedulers."""
        self._require_open("commit")
        if self._taken < len(self._sizes):
            raise RuntimeError("commit() came before the last micro-batch; samples would be lost")
        self._require_weighed()
        shop, self._voted = self._shop, True
        self._passes.close()
        tally = shop.member.vote(self._weight, self._loss, self._began, shop.dials.misapplied)
        if tally.sums.redo:
            raise _Redo
        total = tally.weight
        scale = shop.global_batch_size / total if total else 0.0
        norm = shop.replica.gradients.norm(tally.sums.square) * scale
        if not math.isfinite(norm + tally.loss):
            problem = f"the loss or gradient of step {self.number} is not finite"
            self._redo_once(FloatingPointError(problem))
        if tally.discord:
            self._redo_once(RuntimeError(_DISCORD))
        clip = 1.0 if max_grad_norm is None else min(max_grad_norm / (norm + _CLIP_EPSILON), 1.0)
        self._open = False
        if self._probe:
            (squares, weight), samples = self._probe, shop.global_batch_size
            small = torch.stack(squares).sum().item() * (samples / weight) ** 2
            shop.dials.noise.add(small, weight, norm * norm, total, samples)
        shop.dials.ran(max(self._sizes, default=0))
        loss = tally.loss / total if total else math.nan
        self._profiler.timesheet.add_loss(loss)
        shop.member.commit(tally, scale * clip)
        self.committed, self.grad_norm, self.loss = True, norm, loss

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        shop, began_update, self._open = self._shop, not self._open, False
        error = self._doom or error
        self._passes.close()
        try:
            if began_update:
                return False
            self._profiler.give_up()
            shop.replica.restore_buffers()
            if self._cure(error) or (isinstance(error, Interrupted) and self._only_replica_broke()):
                if peers := shop.replica.sharding.lockstep.group:
                    peers.interrupt()  # they wait for this worker in the middle of a pass
                shop.member.vote(0.0, 0.0, self._began, redo=True)
                return True
            if isinstance(error, Interrupted):
                raise error
            if error is None:
                raise RuntimeError("the `with step` block ended without step.commit()")
            return isinstance(error, _Redo)
        except Interrupted as cause:
            shop.member.lose_group(cause)
            return True
        finally:
            shop.replica.gradients.end()

    def _agree_on_micro_batch(self) -> int:
        shop, sharding = self._shop, self._shop.replica.sharding
        if sharding.parts:
            if shop.member.unsettled or shop.member.group is not self._group:
                raise _Redo  # a fault struck in an evaluation after this step was offered
            together = sharding.lockstep.together(Purpose.STEP, shop.dials.micro_batch_size)
            return self._passes.enter_context(together)
        return shop.dials.micro_batch_size

    def _samples_noise(self) -> bool:
        """From the first micro-batch that counts. A shard's gradient is only a term of one."""
        shop = self._shop
        if self._weight or shop.replica.sharding.parts or self._sizes == [shop.global_batch_size]:
            return False
        return shop.dials.noise.due(self.number, self._profiler.step_seconds)

    def _only_replica_broke(self) -> bool:
        """As it does when a peer runs out of memory. If the peer is dead, the vote will fail."""
        return not (self._group.broken or self._voted)

    def _require_open(self, method: str) -> None:
        if self._doom:
            raise self._doom
        if not self._open or self._voted:
            raise RuntimeError(f"step.{method}() belongs inside `with step:`, before the commit")

    def _require_weighed(self) -> None:
        if self._unweighed is not None:
            raise RuntimeError(
                "a micro-batch had no step.backward(); to leave one out, pass weight=0"
            )

    def _redo_once(self, error: Exception) -> None:
        """A flipped bit does not come back. A model that has diverged does."""
        if self._shop.suspect_step == self.number:
            raise error
        self._shop.suspect_step = self.number
        raise _Redo

    def _cure(self, error: BaseException | None) -> bool:
        """Turn a knob so that the next try does not meet this error, if one can."""
        if self._voted:
            return False
        if isinstance(error, torch.OutOfMemoryError):
            return self._shop.dials.cure_memory(max(self._sizes, default=1))
        return self._shop.dials.cure_recomputation(error)

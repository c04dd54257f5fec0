"""Which samples of a step each Elastic replica trains on. `GroupMember` keeps the shares.

After each step, `LoadBalancer` shifts them by the replicas' speed. It is deterministic, so all
ranks decide alike.
"""

from __future__ import annotations

import heapq
import itertools
import statistics
from collections.abc import Sequence

from trimtab.data import sampler
from trimtab.runtime.settings import TunableSettings

_WINDOW = 8  # steps, in every one of which new shares must have promised a gain
_MIN_GAIN, _MIN_GAIN_SECONDS = 0.05, 0.01
# Where a step's time hardly depends on its samples, a small share looks slow for ever. So shifted
# shares must prove themselves again, against one step of the default shares, at doubling
# intervals.
_FIRST_TRIAL_STEPS, _LAST_TRIAL_STEPS = 32, 1024


class Shares:
    """Replicas take runs of whole micro-batches or, if samples are independent, of samples.

    With streams they take those that they were dealt, whatever their speed.
    """

    def __init__(self, tunables: TunableSettings, degrees: Sequence[float], index: int) -> None:
        """`degrees` are the replicas' effective ones, and `index` is this worker's replica."""
        self.replicas, self.index = len(degrees), index
        self._tunables, self.degrees = tunables, degrees
        self.streams: list[list[int]] | None = None  # of each replica
        self._whole: list[range] | None = None
        self._balance = LoadBalancer(0, [])

    def deal(self) -> None:
        """Divide the next step among the replicas, under the settings that are applied."""
        tunables, total = self._tunables, self._tunables.loader.global_batch_size
        self._whole = None
        if self.streams is not None:
            whole = tunables.whole_micro_batches(tunables.applied)
            by_replica = [[span for index in own for span in whole[index]] for own in self.streams]
            self._whole = list(itertools.chain(*by_replica))
            self._balance.shares = list(map(len, by_replica))
            return
        if not tunables.applied.independent_samples:
            self._whole = list(itertools.chain(*tunables.whole_micro_batches(tunables.applied)))
            total = len(self._whole)
        if total != sum(self._balance.shares):
            self._balance = LoadBalancer(total, self.degrees)

    def observe(self, seconds: Sequence[float] | None) -> None:
        """Take each replica's working time in a committed step, or None for default shares."""
        if self.streams is None:
            self._balance.observe(seconds)

    @property
    def own(self) -> list[range]:
        """This replica's spans of the global batch. No micro-batch may straddle two of them."""
        return self._spans(sampler.spans(0, self._balance.shares)[self.index])

    @property
    def is_first(self) -> bool:
        """Whether this replica is the first that has a share."""
        shares = self._balance.shares
        return bool(shares[self.index]) and not any(shares[: self.index])

    @property
    def largest(self) -> int:
        """The most samples that a replica takes."""
        runs = sampler.spans(0, self._balance.shares)
        return max((sum(map(len, self._spans(run))) for run in runs), default=0)

    def _spans(self, run: range) -> list[range]:
        return [run] if self._whole is None else self._whole[run.start : run.stop]


class LoadBalancer:
    """Each replica's share of `total`, which by default follows its tensor-parallel degree."""

    def __init__(self, total: int, degrees: Sequence[float]) -> None:
        self.shares = self._by_degree = allocate(total, [1 / degree for degree in degrees])
        self._window: list[Sequence[float]] = []
        self._on_trial: list[int] | None = None
        self._shifted_steps, self._trial_steps = 0, _FIRST_TRIAL_STEPS

    def observe(self, seconds: Sequence[float] | None) -> None:
        """Take each replica's working time in a committed step, or None for the default shares."""
        if seconds is None:
            self.shares, self._window, self._on_trial = self._by_degree, [], None
        elif all(self.shares) and all(seconds):
            self._update([s / n for s, n in zip(seconds, self.shares, strict=True)])

    def _update(self, costs: Sequence[float]) -> None:
        """Take each replica's seconds for one unit of its share."""
        if shifted := self._on_trial:
            self._on_trial = None
            if self._is_faster(shifted, costs):
                self.shares = shifted
                self._trial_steps = min(2 * self._trial_steps, _LAST_TRIAL_STEPS)
            return
        self._window.append(costs)
        if self.shares == self._by_degree:
            self._shifted_steps, self._trial_steps = 0, _FIRST_TRIAL_STEPS
        else:
            self._shifted_steps += 1
        if len(self._window) == _WINDOW:
            self._rebalance()
        if self._shifted_steps >= self._trial_steps:
            self._on_trial, self.shares, self._shifted_steps = self.shares, self._by_degree, 0

    def _rebalance(self) -> None:
        window, self._window = self._window, []
        costs = [statistics.median(each) for each in zip(*window, strict=True)]
        proposal = allocate(sum(self.shares), costs)
        if all(self._is_faster(proposal, each) for each in window):
            self.shares = proposal

    def _is_faster(self, proposal: Sequence[int], costs: Sequence[float]) -> bool:
        old, new = _duration(self.shares, costs), _duration(proposal, costs)
        return old - new >= max(_MIN_GAIN * old, _MIN_GAIN_SECONDS)


def allocate(total: int, costs: Sequence[float]) -> list[int]:
    """Return the shares with which the slowest replica ends soonest, given each one's unit cost.

    Every replica gets some if there are enough, since its speed could not be measured otherwise.
    """
    if total <= len(costs) or not costs:
        quickest = set(sorted(range(len(costs)), key=costs.__getitem__)[:total])
        return [int(index in quickest) for index in range(len(costs))]
    spare, speed = total - 2 * len(costs), sum(1 / cost for cost in costs)
    shares = [max(1, int(spare / cost / speed)) for cost in costs]  # safely below the answer
    ends = [((shares[index] + 1) * cost, index) for index, cost in enumerate(costs)]
    heapq.heapify(ends)
    for _ in range(total - sum(shares)):
        index = ends[0][1]
        shares[index] += 1
        heapq.heapreplace(ends, ((shares[index] + 1) * costs[index], index))
    return shares


def _duration(shares: Sequence[int], costs: Sequence[float]) -> float:
    return max(share * cost for share, cost in zip(shares, costs, strict=True))

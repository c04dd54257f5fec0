"""Sum the gradients of shards over the workers that hold them, wherever the shards' edges fall.

Replicas of different degrees have different shards, so an all-reduce will not do. Two holders swap
their terms. More than two do a reduce-scatter and then an all-gather, so that a worker moves about
twice its shard whatever the number of replicas, and all holders get the same bits. The gradient
reducer has one of these for each bucket of shards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor
from torch.nn import Parameter

from trimtab.distributed import collectives
from trimtab.distributed.communicator import Communicator
from trimtab.parallel.tensor.part import Part, ShardSpec


class ShardReducer:
    """Knows which pieces of one bucket go to which peer. It is valid until the next reshard."""

    def __init__(self, views: Mapping[Parameter, Tensor], parts: Mapping[Parameter, Part]) -> None:
        self.owned: list[Tensor] = []  # Each element is in these on exactly one rank.
        # Views of the gradients, by peer:
        self._swapped: dict[int, list[Tensor]] = defaultdict(list)  # with their one other holder
        self._theirs: dict[int, list[Tensor]] = defaultdict(list)  # that the peer sums
        self._ours: dict[int, list[Tensor]] = defaultdict(list)  # that this rank sums
        self._max_holders = 1  # anywhere in the group, since all ranks make the same calls
        for parameter, gradient in views.items():
            self._route(gradient, parts[parameter], parts[parameter].specs[parameter])

    def run(self, group: Communicator) -> None:
        """Sum the bucket in place. Every rank must call it, for each bucket in the same order."""
        peers = self._swapped.keys() | self._theirs.keys() | self._ours.keys()
        if self._max_holders > 1:
            terms = {peer: self._swapped[peer] + self._theirs[peer] for peer in peers}
            sums = {peer: self._swapped[peer] + self._ours[peer] for peer in peers}
            for view, term in collectives.all_to_all(group, terms, sums, on_stream=True):
                view.add_(term)
        if self._max_holders > 2:
            totals = collectives.all_to_all(group, self._ours, self._theirs, on_stream=True)
            for view, total in totals:
                view.copy_(total)

    def _route(self, gradient: Tensor, part: Part, spec: ShardSpec) -> None:
        stripes = part.stripes(spec)
        self.owned += stripes.views(gradient, stripes.owned)
        for segment in part.segments(spec):
            self._max_holders = max(self._max_holders, len(segment.holders))
            peers = [rank for rank in segment.holders if rank != part.rank]
            if part.rank not in segment.holders:
                continue
            if len(peers) == 1:
                self._swapped[peers[0]] += stripes.views(gradient, (segment.run,))
                continue
            portions = segment.portions()
            views = dict(zip(portions, stripes.views(gradient, (*portions.values(),)), strict=True))
            for peer in peers:
                self._theirs[peer].append(views[peer])
                self._ours[peer].append(views[part.rank])

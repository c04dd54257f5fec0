"""Which micro-batch each replica runs in each pass of a Managed step, and with which seed.

Every replica runs equally many passes, since their collectives must pair up, and each of its ranks
loads the same samples. `ManagedRun` plans the passes when the settings change, and `ManagedStep`
loads them.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trimtab.data import generators, sampler
from trimtab.errors import Fatal
from trimtab.runtime.default_group import DefaultGroup
from trimtab.runtime.settings import AgreedSettings, TunableSettings
from trimtab.worker.watchdog import Watchdog

_STAGE_STRIDE = 0x9E3779B97F4A7C15  # between pipeline stages' seeds; it changes both halves


class Pass(NamedTuple):
    """One forward and backward pass of all ranks."""

    spans: tuple[range, ...]  # of the global batch, by replica; those beyond them have none
    lead: range  # the micro-batch whose seed the ranks' common generators get


class Feed:
    """The plan of a step's passes, and the loader that fills them."""

    def __init__(self, peers: DefaultGroup, tunables: TunableSettings) -> None:
        """Every rank calls it, once the state is loaded."""
        self.loader, self.peers, self.tunables = tunables.loader, peers, tunables
        self._state = state = tunables.state
        self.layout = layout = state.layout
        if layout.replicas > 1:  # one replica cannot tell, and takes the checkpoint's word
            common = _find_common(peers, layout.data_parallel_ranks[0])
            state.cursor = dataclasses.replace(state.cursor, common_generators=common)
        # Under FSDP2 a draw may decide which layers run, as in LayerDrop, and ranks that disagree
        # would deadlock. So the host's generators stay alike where the script made them so.
        self._common = state.cursor.common_generators if layout.fsdp else ()
        self.passes = self.plan(tunables.applied)
        if layout.pipelined:
            tunables.keep_micro_batches()
            self._require_equal_sizes()

    def begin_loop(self, watchdog: Watchdog) -> None:
        """Get ready for a loop that has steps to take. Every rank calls it."""

    def plan(self, agreed: AgreedSettings) -> list[Pass]:
        """Return the passes of a step under those settings."""
        tunables, replicas = self.tunables, self.layout.replicas
        if agreed.independent_samples:
            return split_evenly(
                self.loader.global_batch_size, replicas, tunables.size_under(agreed)
            )
        return deal_whole(tunables.whole_micro_batches(agreed), replicas, bool(self._common))

    def spans(self, replica: int) -> list[range]:
        """Return a replica's span of the global batch in each pass. It pads with the last one's."""
        return [each.spans[min(replica, len(each.spans) - 1)] for each in self.passes]

    def sizes(self) -> list[list[int]]:
        """Return the samples that count, by replica and pass: 0 for a padding micro-batch."""
        return [
            [len(each.spans[replica]) if replica < len(each.spans) else 0 for each in self.passes]
            for replica in range(self.layout.replicas)
        ]

    def load(self, spans: Sequence[range]) -> Iterator[Any]:
        """Return the current step's micro-batches for those spans."""
        return self.loader.read(self._state.cursor.position, spans)

    def stand_ins(self, weights: list[list[float]]) -> tuple[range, Iterator[Any]]:
        """Return a span that has weight, and its micro-batch as often as it is asked for.

        It runs in the place of those that have none. Every rank calls it, with all the weights.
        """
        replica, index = find_heaviest(weights)
        span = self.spans(replica)[index]
        return span, self._repeat(span)

    def seed(self, span: range, lead: range) -> None:
        """Seed the generators for a micro-batch. Those common to all ranks follow `lead`."""
        order, step = self._state.cursor.order, self._state.step
        shift = self.layout.stage * _STAGE_STRIDE
        own, common = (
            (order.micro_batch_seed(step, each) + shift) % 2**64 for each in (span, lead)
        )
        generators.seed(own, self.loader.device)
        generators.seed(common, only=self._common)

    def _repeat(self, span: range) -> Iterator[Any]:
        while True:
            yield from self.load([span])

    def _require_equal_sizes(self) -> None:
        if len(sizes := {len(span) for each in self.passes for span in each.spans}) > 1:
            cursor = self._state.cursor
            raise Fatal(
                f"a pipeline needs micro-batches of one size, and these have {min(sizes)} to "
                f"{max(sizes)} samples: make global_batch_size a multiple of micro_batch_size "
                f"times {cursor.replicas}, the number of replicas at the job's full size"
            )


def find_heaviest(weights: list[list[float]]) -> tuple[int, int]:
    """Return the replica and the pass of the micro-batch that has the most weight."""
    replica = max(range(len(weights)), key=lambda each: max(weights[each]))
    return replica, weights[replica].index(max(weights[replica]))


def deal_whole(micro_batches: list[list[range]], replicas: int, in_lockstep: bool) -> list[Pass]:
    """Deal out the micro-batches of the job at full size, given for each of its replicas.

    With `in_lockstep`, only those share a pass that do so at full size, since they share draws.
    """
    rounds = [list(filter(None, each)) for each in itertools.zip_longest(*micro_batches)]
    return [
        Pass(tuple(spans[start : start + replicas]), spans[0])
        for spans in (rounds if in_lockstep else [list(itertools.chain(*rounds))])
        for start in range(0, len(spans), replicas)
    ]


def split_evenly(samples: int, replicas: int, micro_batch_size: int) -> list[Pass]:
    """Cut independent samples anew, so that all replicas have about as many in each pass."""
    shares = sampler.spans(0, sampler.even_shares(samples, replicas))
    count = math.ceil(len(shares[0]) / micro_batch_size)
    cuts = [sampler.spans(share.start, sampler.even_shares(len(share), count)) for share in shares]
    return deal_whole(cuts, replicas, in_lockstep=True)


def _find_common(peers: DefaultGroup, first_replica: int) -> tuple[str, ...]:
    """Return the names of the host's generators that were seeded alike on all replicas.

    `first_replica` is the rank that has this rank's place in the first replica.
    """
    own = generators.fingerprints()
    told = peers.gather(json.dumps(own).encode() if peers.rank == first_replica else b"")
    names, first = list(json.loads(next(filter(None, told)))), json.loads(told[first_replica])
    differing = peers.all_reduce([own.get(name) != first.get(name) for name in names])
    return tuple(name for name, count in zip(names, differing, strict=True) if not count)

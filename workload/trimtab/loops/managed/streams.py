"""`StreamFeed`: the passes of a Managed step whose samples come from streams.

Replica `r` of `n` reads streams `r`, `r + n` and so on, and can load no other's micro-batch. So it
pads with its own. One that has no stream, in a job above its full size, reads along with another.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from trimtab.data import generators
from trimtab.data.streams.provider import Streams
from trimtab.errors import Fatal
from trimtab.loops.managed.feed import Feed, Pass, deal_whole, find_heaviest
from trimtab.runtime.default_group import DefaultGroup
from trimtab.runtime.settings import AgreedSettings, TunableSettings
from trimtab.state.layout import Layout
from trimtab.state.training_state import TrainingState
from trimtab.worker.watchdog import Watchdog, WatchdogPhase


def keep_positions(streams: Streams, state: TrainingState) -> None:
    """Make this replica's streams part of the state. Call it before that is loaded."""
    streams.follow(lambda: state.cursor, lambda count: _streams_of(state.layout, count))
    state.local.append(streams)


class StreamFeed(Feed):
    """The plan of a step's passes, in which each stream stays with one replica."""

    def __init__(self, peers: DefaultGroup, tunables: TunableSettings, streams: Streams) -> None:
        """Every rank calls it, once the state is loaded."""
        super().__init__(peers, tunables)
        self._streams, cursor = streams, tunables.state.cursor
        if streams.source.movable:
            return
        if cursor.replicas != self.layout.replicas:
            raise Fatal(
                f"the job has read {cursor.replicas} streams, and its {self.layout.replicas} "
                "replicas now pass one iterable each. Go back to that size, or pass a function: "
                "lambda index, count: stream"
            )
        if cursor.replicas > 1:  # as the script's own draws would differ
            streams.seeded_apart = tuple(generators.states().keys() - cursor.common_generators)

    def begin_loop(self, watchdog: Watchdog) -> None:
        """Open this replica's streams. Each round of a replay starts the watchdog's time anew."""

        def gather(data: bytes) -> list[bytes]:
            watchdog.enter(WatchdogPhase.RESTORE, waiting=True)
            reports = self.peers.gather(data)
            watchdog.enter(WatchdogPhase.RESTORE)
            return reports

        with watchdog.during(WatchdogPhase.RESTORE):
            self._streams.hold(_streams_of(self.layout, self._state.cursor.replicas), gather)

    def plan(self, agreed: AgreedSettings) -> list[Pass]:
        whole = self.tunables.whole_micro_batches(agreed)
        return deal_whole(whole, self.layout.replicas, in_lockstep=True)

    def spans(self, replica: int) -> list[range]:
        first = self.passes[0].spans
        padding = first[replica % len(first)]
        return [
            each.spans[replica] if replica < len(each.spans) else padding for each in self.passes
        ]

    def stand_ins(self, weights: list[list[float]]) -> tuple[range, Iterator[Any]]:
        """A replica whose micro-batches all weigh nothing borrows one from another."""
        replica, position = self.layout.replica, self._state.cursor.position
        lender, index = find_heaviest(weights)
        if weights[lender][index] and not all(map(any, weights)):
            span, lends = self.spans(lender)[index], replica == lender and self.layout.leads_replica
            sent = self.peers.gather(self.loader.encode(position, span) if lends else b"")
            if not any(weights[replica]):
                return span, map(self.loader.decode, itertools.repeat(b"".join(sent)))
        span = self.spans(replica)[weights[replica].index(max(weights[replica]))]
        return span, self._repeat(span)


def _streams_of(layout: Layout, count: int) -> range:
    return range(layout.replica % count, count, layout.replicas)

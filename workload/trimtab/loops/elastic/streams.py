"""Deal a job's streams to the replicas of a new group, and open them. `GroupMember` calls this.

A stream moves whole, and its new holder must first find its position again. So streams stay where
they are as far as even shares allow, and never move to balance speeds. Every worker knows every
stream's position, and so can take over from a dead one without a checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from trimtab.data.streams.provider import REPLAYING, Gather, Streams
from trimtab.distributed import collectives
from trimtab.distributed.communicator import Interrupted
from trimtab.loops.elastic.rendezvous import Rendezvous
from trimtab.loops.elastic.shares import Shares, allocate
from trimtab.worker.watchdog import WatchdogPhase


def take_over(streams: Streams, rendezvous: Rendezvous, shares: Shares) -> bool:
    """Open this replica's streams. Return whether all have the next step. Every rank calls it."""
    group, replicas, gather = rendezvous.group, rendezvous.replicas, _gathering(rendezvous)
    assert group
    held = [json.loads(each) for each in gather(json.dumps(streams.held).encode())]
    by_replica = [{index for rank in ranks for index in held[rank]} for ranks in replicas]
    shares.streams = deal(len(streams.spans), shares.degrees, by_replica)
    speaks = group.rank == replicas[shares.index][0]
    streams.exchange(gather, speaks=bool(streams.held))  # for the streams that move
    enough = streams.hold(shares.streams[shares.index], gather)
    streams.exchange(gather, speaks)
    return enough


def deal(count: int, degrees: Sequence[float], held: Sequence[Collection[int]]) -> list[list[int]]:
    """Return each replica's streams, given its degree and those that it has open."""
    order = sorted(range(len(degrees)), key=lambda replica: -len(held[replica]))  # these win ties
    quotas = dict(zip(order, allocate(count, [1 / degrees[each] for each in order]), strict=True))
    free, dealt = set(range(count)), []
    for replica, own in enumerate(held):
        dealt.append(sorted(free.intersection(own))[: quotas[replica]])
        free -= set(dealt[-1])
    rest = iter(sorted(free))
    return [
        sorted(own + [next(rest) for _ in range(quotas[replica] - len(own))])
        for replica, own in enumerate(dealt)
    ]


def _gathering(rendezvous: Rendezvous) -> Gather:
    """Return a collective of the group. Each call starts the watchdog's time for a restore anew."""
    group, watchdog = rendezvous.group, rendezvous.session.watchdog
    assert group

    def gather(data: bytes) -> list[bytes]:
        if data == REPLAYING and rendezvous.elastic and rendezvous.halted:  # The save is urgent.
            raise Interrupted("the job is to stop while a stream is replayed")
        watchdog.enter(WatchdogPhase.RESTORE, waiting=True)
        reports = collectives.all_gather_bytes(group, data)
        watchdog.enter(WatchdogPhase.RESTORE)
        return reports

    return gather

"""A script's calls between steps that need other workers' shards, and so must outlive faults."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from trimtab.comm.group import Interrupted
from trimtab.elastic.member import Member
from trimtab.elastic.replica import Replica
from trimtab.parallel import reshard
from trimtab.parallel.lockstep import Purpose
from trimtab.session.watch import Phase

Result = TypeVar("Result")


def evaluate(member: Member, replica: Replica, function: Callable[[], Result]) -> Result:
    def in_replica() -> Result:
        member.session.watch.enter(Phase.EVALUATE)
        with replica.sharding.lockstep.together(Purpose.EVALUATE):
            result = function()
            replica.sharding.lockstep.peers.confirm()
        return result

    if not replica.sharding.parts:
        return function()
    return _run(member, replica, Purpose.EVALUATE, in_replica)


def collect(member: Member, replica: Replica) -> dict[Tensor, Tensor]:
    """Whole copies of the sharded parameters, on the CPU."""
    lockstep, parts = replica.sharding.lockstep, replica.sharding.parts

    def in_replica() -> dict[Tensor, Tensor]:
        copies, member.collected = member.collected, {}
        if not copies:
            with lockstep.together(Purpose.STATE_DICT), lockstep.waiting():
                for part in parts:
                    held = tuple(part.table[rank] for rank in lockstep.ranks)
                    copies |= reshard.collect(lockstep.peers, part, held, range(len(held)))
        return copies

    return _run(member, replica, Purpose.STATE_DICT, in_replica) if parts else {}


def _run(member: Member, replica: Replica, purpose: Purpose, work: Callable[[], Result]) -> Result:
    member.calls += 1
    step = replica.state.step
    while True:
        if member.seating.group is None or member.unsettled:
            member.regroup(purpose)
        if replica.state.step < step:
            raise RuntimeError(f"a shard of step {step} was lost while this worker was {purpose}")
        try:
            return work()
        except Interrupted as cause:
            member.lose_group(cause)

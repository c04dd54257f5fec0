"""After a census, put a sharded model's parts where they are needed, and connect the replicas.

A call that needs other workers' shards may find those workers dead, new or elsewhere in their
script. It then goes through a census as an errand, which the whole group serves: `state_dict` gets
its weights from whoever has them, and the workers that are in one `evaluate` become a replica.
"""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor

from trimtab.elastic.census import Census
from trimtab.elastic.replica import Replica
from trimtab.elastic.seating import Seating
from trimtab.parallel import reshard
from trimtab.parallel.layout import Replicas
from trimtab.parallel.lockstep import Purpose


def place(seating: Seating, census: Census, replica: Replica) -> dict[Tensor, Tensor]:
    """Every rank calls it. One that is in `state_dict` gets the sharded parameters, whole."""
    group, sharding = seating.group, replica.sharding
    collected: dict[Tensor, Tensor] = {}
    assert group
    serving = not seating.in_transit and any(each.purpose for each in census.entries)
    replicas = _evaluators(census, seating.replicas) if serving else seating.replicas
    purposes = [each.purpose for each in census.entries] if serving else []
    collectors = [rank for rank, each in enumerate(purposes) if each == Purpose.STATE_DICT]
    for part, table in zip(sharding.parts, census.tables, strict=False):
        collected |= reshard.collect(group, part, table, collectors)
        reshard.reshard(group, part, table, replicas)
    needed = not seating.in_transit and (serving or census.aligned)
    ranks = next((each for each in replicas if needed and group.rank in each), ())
    sharding.lockstep.group, sharding.lockstep.ranks = seating.form_replica(ranks), ranks
    return collected


def _evaluators(census: Census, replicas: Replicas) -> Replicas:
    """Within each replica, the workers that are in the same call."""
    teams: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for number, ranks in enumerate(replicas):
        for rank in ranks:
            if (entry := census.entries[rank]).purpose == Purpose.EVALUATE:
                teams[number, entry.witnessed, entry.calls].append(rank)
    return tuple(map(tuple, teams.values()))

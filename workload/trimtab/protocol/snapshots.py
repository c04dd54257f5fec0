"""What the operator tells pods about snapshots in memory, and what their agents report of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SnapshotKnobs:
    """The defaults are those of an operator that knows no snapshots."""

    enabled: bool = False
    every_step: bool = False  # whatever that costs; otherwise as often as is cheap
    faulty: tuple[str, ...] = ()  # pods with a GPU that is marked faulty, which may take none


@dataclass(frozen=True)
class SnapshotReport:
    """A pod's snapshots. It changes seldom; the newest step is `Report.snapshot_step`."""

    held_bytes: float = 0.0  # its own ranks', and those that it mirrors
    lacking_bytes: float = 0.0  # of memory, if that is why it takes none
    problem: str = ""  # why it takes none or mirrors none, for any other cause
    mirrored: bool = False  # its ranks' snapshots go to a pod on another node
    period: int = 0  # steps from one snapshot to the next
    resumed_step: int | None = None  # if the current workers started from a snapshot
    new_pods: int = 0  # of the whole job, which held none of that snapshot, and fetched it


def mirror_places(nodes: Sequence[str]) -> dict[int, int]:
    """Given the node of each pod of a Plan, map a pod's place to that of its mirror, if it has one.

    That is usually the next pod, and always on another node. No pod mirrors two, unless one node
    has more than half of the pods. The operator needs the workers' answer, to keep those pods.
    """
    counts = Counter(nodes)  # in the order in which nodes first appear
    order = {node: place for place, node in enumerate(counts)}
    if len(order) < 2:
        return {}
    ring = sorted(range(len(nodes)), key=lambda pod: order[nodes[pod]])
    mirrors, stride = {}, max(counts.values())
    for index, pod in enumerate(ring):
        mirrors[pod] = ring[(index + stride) % len(ring)]
        if nodes[mirrors[pod]] == nodes[pod]:
            others = [each for each in ring if nodes[each] != nodes[pod]]
            mirrors[pod] = others[index % len(others)]
    return mirrors

"""Which pod mirrors which, and which snapshot to resume from. All ranks reach the same answers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from trimtab.pod.snapshot_link import Holder, Part

Copies = list[tuple[Holder, Part]]


def assign_mirrors(pods: Sequence[Holder]) -> dict[Holder, Holder]:
    """Give each pod a mirror on another node, if there is one: usually the next pod.

    No pod mirrors two, unless one node has more than half of the pods.
    """
    counts = Counter(pod.node for pod in pods)  # in the order in which nodes first appear
    places = {node: place for place, node in enumerate(counts)}
    ring, stride = sorted(pods, key=lambda pod: places[pod.node]), max(counts.values())
    mirrors = {}
    for index, pod in enumerate(ring):
        mirror = ring[(index + stride) % len(ring)]
        if mirror.node == pod.node:
            others = [each for each in ring if each.node != pod.node]
            mirror = others[index % len(others)] if others else pod
        if mirror is not pod:
            mirrors[pod] = mirror
    return mirrors


def newest_whole(held: Mapping[Holder, Iterable[Part]], series: str) -> list[Copies]:
    """Return, by rank, the copies of the latest snapshot that lacks no part. Empty if none does."""
    snapshots: dict[tuple[int, ...], dict[int, Copies]] = defaultdict(lambda: defaultdict(list))
    for holder, parts in held.items():
        for part in parts:
            if part.series == series:
                snapshots[part.snapshot][part.rank].append((holder, part))
    for _, by_rank in sorted(snapshots.items(), reverse=True):
        _, part = next(iter(by_rank.values()))[0]
        if len(by_rank) == part.world:
            return [by_rank[rank] for rank in range(part.world)]
    return []

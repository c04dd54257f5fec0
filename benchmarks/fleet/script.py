"""Deal faults and decoys out over a world, so that it is never in doubt which caused a cordon."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from benchmarks.fleet.decoys import Decoy
from benchmarks.fleet.faults import FATAL_XIDS, Kind, Site
from benchmarks.fleet.world import GPUS, MINUTE, World

WARM_UP = 20 * MINUTE  # history from before the first pass
REST = 3 * MINUTE  # between one thing and the next on a node
MOST_FAULTY = 0.25  # of a job at once, since more is a signal common to it; but one node at least
TRIES = 300


@dataclass(frozen=True)
class Episode:
    key: str  # the kind of evidence that a right cordon gives
    hard: bool
    node: int
    ticks: slice
    description: str


class Script:
    def __init__(self, world: World) -> None:
        self.world = world
        self.episodes: list[Episode] = []
        self.decoy_ends: list[int] = []  # the last tick of each
        self._taken = np.zeros(world.work.shape, bool)
        self._faulty = np.zeros(world.work.shape, bool)

    def add_stale_xids(self, share: float) -> None:
        """Fatal codes from before the history begins, on nodes to which nothing else happens."""
        world = self.world
        for node in np.flatnonzero(world.rng.random(len(world.names)) < share):
            if not world.models[node].is_amd:
                world.xid[node, world.rng.integers(GPUS)] = world.rng.choice(FATAL_XIDS)
                self._taken[node] = True

    def add_decoys(self, decoys: Sequence[Decoy], number: int) -> None:
        """As many of that number as there is room for."""
        for decoy in islice(cycle(decoys), number):
            length = round(self.world.rng.uniform(*decoy.minutes) * MINUTE)
            for site in filter(None, (self._site(length) for _ in range(TRIES))):
                nodes = site.job.nodes if decoy.whole_job else [site.node]
                if len(nodes) > decoy.whole_job and self._take(nodes, site.ticks):
                    decoy.inject(site)
                    self.decoy_ends.append(site.ticks.stop - 1)
                    break

    def add_faults(self, kinds: Sequence[Kind], number: int) -> None:
        """Likewise. Each strikes a node while it runs a job, and is then repaired."""
        for kind in islice(cycle(kinds), number):
            for site in filter(None, (self._site(kind.num_ticks) for _ in range(TRIES))):
                if self._suits(kind, site) and self._take([site.node], site.ticks):
                    self._faulty[site.node, site.ticks] = not kind.hard
                    severity, model = kind.inject(site), self.world.models[site.node].name
                    where = f"{model} in a job of {len(site.job.nodes)}"
                    description = f"{kind.name} of {severity:.3g}, {where}"
                    episode = Episode(kind.key, kind.hard, site.node, site.ticks, description)
                    self.episodes.append(episode)
                    break

    def _site(self, length: int) -> Site | None:
        world = self.world
        node = int(world.rng.integers(len(world.names)))
        start = int(world.rng.integers(WARM_UP, world.num_ticks - length))
        number = int(world.work[node, start])
        if number < 0 or world.work[node, start + length - 1] != number:
            return None
        return Site(world, world.jobs[number], node, slice(start, start + length))

    def _suits(self, kind: Kind, site: Site) -> bool:
        nodes = site.job.nodes
        if not kind.fits(self.world.models[site.node]) or len(nodes) <= kind.needs_traffic:
            return False
        others = self._faulty[nodes, site.ticks].sum(axis=0).max()
        return kind.hard or others < max(1, int(MOST_FAULTY * len(nodes)))

    def _take(self, nodes: list[int], ticks: slice) -> bool:
        if self._taken[nodes, ticks.start - REST : ticks.stop + REST].any():
            return False
        self._taken[nodes, ticks] = True
        return True

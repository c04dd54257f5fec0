"""What happens to sound nodes, and must cordon none."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.fleet.faults import FATAL_XIDS, SOFT, Site
from benchmarks.fleet.world import GPUS, MINUTE

APPLICATION_XIDS = (8, 13, 31, 32, 43, 45, 63, 94, 109)


@dataclass(frozen=True)
class Decoy:
    name: str
    inject: Callable[[Site], object]
    minutes: tuple[float, float]  # the shortest and the longest
    whole_job: bool = False
    raw: bool = False  # only the queries can be misled by it, not detection itself


def _transient(site: Site) -> None:
    kinds = [kind for kind in SOFT if kind.fits(site.world.models[site.node])]
    kinds[site.world.rng.integers(len(kinds))].inject(site)


def _cap(site: Site) -> None:
    site.world.limit[site.gpus(all_share=0.5)] = site.world.rng.uniform(0.45, 0.9)


def _idle(site: Site) -> None:
    where = site.gpus(all_share=0.3)
    site.world.activity[where] = site.world.demand[where] = 0


def _slight_loss(site: Site) -> None:
    node, port, ticks = site.port()
    site.world.loss[node, port, ticks] = site.between(0.0005, 0.003)
    site.world.loss[node, port, site.world.rng.integers(ticks.start, ticks.stop)] = 0.05


def _application_xid(site: Site) -> None:
    site.world.xid[site.gpus(all_share=0.5)] = site.world.rng.choice(APPLICATION_XIDS)


def _sentinel(site: Site) -> None:
    site.world.blank[site.gpus()] = site.world.rng.integers(1, 4)


def _gap(site: Site) -> None:
    world = site.world
    for dark in ([world.gpus_dark], [world.host_dark], [world.gpus_dark, world.host_dark])[
        world.rng.integers(3)
    ]:
        dark[site.node, site.ticks] = 1


def _restart(site: Site) -> None:
    """It comes back at another address, with its counters at zero, and some GPUs late."""
    world, node, end = site.world, site.node, site.ticks.stop
    world.gpus_dark[node, site.ticks] = world.restarts[node, site.ticks.start] = 1
    world.gone[node, world.rng.integers(1, GPUS + 1) :, end : end + 1] = 1


def _staggered(site: Site) -> list[Site]:
    """The job's nodes, each of which begins and ends up to a minute apart."""
    rng, ticks = site.world.rng, site.ticks
    return [
        replace(site, node=node, ticks=slice(ticks.start + late, ticks.stop - early))
        for node in site.job.nodes
        for late, early in [rng.integers(MINUTE + 1, size=2)]
    ]


def _warm_room(site: Site) -> None:
    degrees = site.world.rng.uniform(8, 30)
    for each in _staggered(site):
        ticks = np.arange(each.ticks.stop - each.ticks.start)
        ramp = np.minimum(1, (1 + np.minimum(ticks, ticks[::-1])) / (2 * MINUTE))
        site.world.room[each.node, each.ticks] = degrees * ramp


def _lossy_fabric(site: Site) -> None:
    (_, port, _), loss = site.port(), site.between(0.003, 0.05)
    for each in _staggered(site):
        site.world.loss[each.node, port, each.ticks] = loss * site.between(0.7, 1.4)


def _dead_switch(site: Site) -> None:
    world, (_, port, ticks), nodes = site.world, site.port(), site.job.nodes
    world.up[nodes, port, ticks], world.packets[nodes, 1:, ticks] = 0, 0
    world.flaps[nodes, port, ticks.start] = 1
    world.host_dark[nodes, ticks] = world.gpus_dark[nodes, ticks] = port == 0


def _shared_xid(site: Site) -> None:
    site.world.xid[site.job.nodes, 0, site.ticks] = site.world.rng.choice(FATAL_XIDS)


DECOYS = (
    *[Decoy("a soft fault that passes", _transient, (0.5, 3))] * 4,
    Decoy("a power cap", _cap, (5, 20)),
    Decoy("idle GPUs", _idle, (1, 15)),
    Decoy("slight loss with a burst", _slight_loss, (5, 15)),
    Decoy("a gap in scraping", _gap, (0.5, 6)),
    Decoy("an exporter's restart", _restart, (0.5, 2)),
    Decoy("an application's XID", _application_xid, (1, 10), raw=True),
    Decoy("sentinels", _sentinel, (0.5, 6), raw=True),
    Decoy("a warm room", _warm_room, (6, 15), whole_job=True),
    Decoy("a lossy fabric", _lossy_fabric, (6, 15), whole_job=True),
    Decoy("a dead switch", _dead_switch, (2, 10), whole_job=True),
    Decoy("a fatal XID across a job", _shared_xid, (2, 5), whole_job=True, raw=True),
)

"""The faults that are injected. Their severities owe nothing to the detector's thresholds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.fleet.world import GPUS, MINUTE, Job, Model, World

FATAL_XIDS = (46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158)


@dataclass(frozen=True)
class Site:
    """Where and when something happens."""

    world: World
    job: Job
    node: int
    ticks: slice

    def gpus(self, all_share: float = 0) -> tuple[int, int | slice, slice]:
        rng = self.world.rng
        return (
            self.node,
            slice(None) if rng.random() < all_share else rng.integers(GPUS),
            self.ticks,
        )

    def port(self) -> tuple[int, int, slice]:
        return self.node, self.world.rng.choice(self.world.data_ports(self.node)), self.ticks

    def between(self, low: float, high: float) -> float:
        """Each factor of the range is as likely as any other, so mild cases are common."""
        return float(np.exp(self.world.rng.uniform(np.log(low), np.log(high))))


@dataclass(frozen=True)
class Kind:
    name: str
    inject: Callable[[Site], float]  # returns the severity
    key: str  # the kind of evidence that a right cordon gives
    hard: bool = False
    fits: Callable[[Model], bool] = lambda _: True
    needs_traffic: bool = False

    @property
    def num_ticks(self) -> int:
        return (2 if self.hard else 10) * MINUTE


def _gpu(cause: str, low: float, high: float, rounded: bool = False) -> Callable[[Site], float]:
    def inject(site: Site) -> float:
        severity = round(site.between(low, high)) if rounded else site.between(low, high)
        getattr(site.world, cause)[site.gpus()] = severity
        return severity

    return inject


def _clock(cause: str, low: float, high: float) -> Callable[[Site], float]:
    def inject(site: Site) -> float:
        lost = site.world.rng.uniform(low, high)
        getattr(site.world, cause)[site.gpus(all_share=0.25)] = lost
        site.world.pace[site.job.nodes, site.ticks] = 1 - lost
        return lost

    return inject


def _port(cause: str, low: float, high: float) -> Callable[[Site], float]:
    def inject(site: Site) -> float:
        getattr(site.world, cause)[site.port()] = severity = site.between(low, high)
        return severity

    return inject


def _xid(site: Site) -> float:
    site.world.xid[site.gpus()] = code = site.world.rng.choice(FATAL_XIDS)
    return code


def _narrow(site: Site) -> float:
    site.world.width[site.gpus()] = lanes = site.world.rng.choice([8, 4, 1])
    return lanes


def _degrade(site: Site) -> float:
    share = site.world.rng.choice([0.5, 0.25])
    site.world.speed[site.port()] *= share
    return share


def _flap(site: Site) -> float:
    node, port, ticks = site.port()
    minutes = site.between(0.5, 3)
    flaps = site.world.flaps[node, port, ticks]
    flaps[:] = site.world.rng.poisson(1 / (minutes * MINUTE), len(flaps))
    flaps[0] = 1
    return minutes


def _cut(site: Site) -> float:
    site.world.up[site.port()] = 0
    return 1


def _nvidia(model: Model) -> bool:
    return not model.is_amd


def _rdma(model: Model) -> bool:
    return model.rdma


HARD = (
    Kind("uncorrectable ECC", _gpu("ecc", 1, 20, rounded=True), "ecc", True),
    Kind("fatal XID", _xid, "xid", True, _nvidia),
    Kind("failed row remap", _gpu("remap_failed", 1, 1), "remap", True, _nvidia),
    Kind(
        "unhealthy by AMD's exporter", _gpu("unhealthy", 1, 1), "health", True, lambda m: m.is_amd
    ),
)
SOFT = (
    Kind("thermal throttling", _clock("heat", 0.05, 0.6), "slow"),
    Kind("power brake", _clock("brake", 0.5, 0.75), "slow", fits=_nvidia),
    Kind("slow GPU", _clock("stuck", 0.1, 0.6), "slow"),
    Kind("vanished GPU", _gpu("gone", 1, 1), "missing"),
    Kind("PCIe replays", _gpu("pcie_errors", 1, 1000), "pcie", fits=lambda m: m.tells_why),
    Kind("narrow PCIe link", _narrow, "pcie", fits=_nvidia),
    Kind("NVLink or xGMI errors", _gpu("link_errors", 1, 1000), "interconnect"),
    Kind("packet loss", _port("loss", 0.005, 0.1), "loss", needs_traffic=True),
    Kind("symbol errors", _port("symbol_errors", 1, 1000), "errors", False, _rdma, True),
    Kind("degraded port", _degrade, "degraded", needs_traffic=True),
    Kind("flapping port", _flap, "flaps", needs_traffic=True),
    Kind("dead port", _cut, "down", False, _rdma, True),
)
# No counter of the node's own ports shows it, so it is meant to end as a suspicion.
PATH_LOSS = Kind(
    "loss on the path", _port("retransmits", 0.005, 0.1), "retransmits", False, _rdma, True
)

"""From causes to what the devices would measure, with each one's own spread and noise."""

from dataclasses import dataclass

import numpy as np

from benchmarks.fleet.world import TICK, World

Signals = dict[str, np.ndarray]  # by node, device and tick. A counter is its growth in a second

IDLE, POWER_CAP, THERMAL, POWER_BRAKE = 0x1, 0x4, 0x20, 0x88
POWER_LAW = 2.2  # power grows with the clock to this power


@dataclass(frozen=True)
class Sensors:
    gpus: Signals
    ports: Signals


def sense(world: World) -> Sensors:
    return Sensors(_gpus(world), _ports(world))


def _gpus(world: World) -> Signals:
    rng, shape = world.rng, world.demand.shape

    def noise(deviation: float, dimensions: int = 3) -> np.ndarray:
        """Of each node, of each GPU, or of each sample."""
        size = shape[:dimensions] + (1,) * (3 - dimensions)
        return deviation * rng.standard_normal(size, np.float32)

    def rated(field: str) -> np.ndarray:
        return np.array([getattr(m, field) for m in world.models], np.float32)[:, None, None]

    idle, slowdown = world.activity == 0, rated("slowdown")
    spoiled = world.heat + world.brake + world.stuck
    waiting = np.where(spoiled > 0, 1, 0.25 + 0.75 * world.pace[:, None])
    demand = np.maximum(0.1, world.demand * waiting * (1 + noise(0.04, 2) + noise(0.04)))
    inlet = 25 + noise(2, 1) + world.room[:, None]
    rise = (slowdown - 42) * (1 + noise(0.07, 2))  # at the board's limit
    allowed = np.minimum(demand, world.limit)
    bearable = np.minimum(allowed, (slowdown - inlet) / rise)
    lost = np.where(idle, 0, np.minimum(0.9, spoiled * (1 + noise(0.1))))
    clock = (bearable / demand) ** (1 / POWER_LAW) * (1 - lost)
    power = np.maximum(0.1, demand * clock**POWER_LAW)
    overheated = (world.heat > 0) & ~idle
    by_heat = 1 - (bearable / allowed) ** (1 / POWER_LAW) + np.where(overheated, lost, 0)
    # A GPU near its limit goes in and out of throttling, and a flag is only a sample of that.
    thermal = np.minimum(1, 6 * by_heat)
    capped = np.clip(10 * (demand / world.limit - 0.95), 0, 1) * (1 - thermal)
    capped *= (world.brake + world.stuck == 0) & ~idle
    braked = (world.brake > 0) & ~idle
    draw = rng.random(shape, np.float32)
    reasons = IDLE * idle + THERMAL * (draw < thermal) + POWER_CAP * (1 - draw < capped)
    activity = world.activity + noise(0.5) * world.activity * (1 - world.activity)
    return {
        "activity": np.clip(activity, 0, 1).round(2),
        "sm_activity": np.clip(0.65 * world.demand * waiting + noise(0.02), 0, 0.98) * ~idle,
        "clock": np.where(idle, 345, (rated("clock") * clock / 15).round() * 15),
        "reasons": reasons + POWER_BRAKE * braked,
        "thermal": np.where(rated("is_amd") > 0, np.maximum(thermal, braked), thermal),
        "capped": capped,
        "temperature": (np.where(overheated, slowdown, inlet + rise * power) + noise(1)).round(),
        "power": rated("watts") * power * (1 + noise(0.03)),
        "power_limit": rated("watts") * world.limit,
        "pcie_errors": _events(world, world.pcie_errors),
        "pcie_width": world.width,
        "interconnect_errors": _events(world, world.link_errors),
    }


def _ports(world: World) -> Signals:
    def bursty(rate: np.ndarray, deviation: float) -> np.ndarray:
        return rate * world.rng.lognormal(-(deviation**2) / 2, deviation, rate.shape)

    packets = bursty(world.packets * world.up, 0.15)
    lost = bursty(packets * world.loss, 0.2)
    lost[:, 0] += world.strays
    return {
        "packets": packets,
        "lost": _events(world, lost),
        "retransmits": _events(world, bursty(packets * (world.retransmits + world.loss), 0.3)),
        "errors": _events(world, bursty(world.symbol_errors, 0.3)),
        "flaps": world.flaps / TICK,
        "up": world.up,
        "speed": world.speed,
    }


def _events(world: World, rate: np.ndarray) -> np.ndarray:
    return world.rng.poisson(rate * TICK) / TICK

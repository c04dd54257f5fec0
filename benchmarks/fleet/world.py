"""A simulated fleet: its nodes, their jobs, and the causes that act on each device over time.

No number here was measured on a GPU. Time goes in ticks, each as long as an exporter's collection.
"""

from dataclasses import dataclass
from itertools import count

import numpy as np

TICK = 30
MINUTE = 60 // TICK
GPUS = 8
PORTS = ("eth0", "mlx5_0", "mlx5_1", "mlx5_2")  # the last has no cable
JOB_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 16)


@dataclass(frozen=True)
class Model:
    name: str
    exporter: str  # "dcgm", "dcgm-4.9", "amd" or "amd_", which is AMD's with its prefix
    clock: int
    watts: int
    slowdown: int  # °C
    tells_why: bool = True  # its exporter says why a clock is low
    rdma: bool = True

    @property
    def is_amd(self) -> bool:
        return self.exporter.startswith("amd")


H100 = Model("NVIDIA H100 80GB HBM3", "dcgm", 1980, 700, 87)
H200 = Model("NVIDIA H200", "dcgm-4.9", 1980, 700, 87)
A100 = Model("NVIDIA A100-SXM4-80GB", "dcgm", 1410, 400, 85, rdma=False)
MI300 = Model("AMD Instinct MI300X", "amd_", 2100, 750, 100)
MI250 = Model("AMD Instinct MI250X", "amd", 1700, 560, 100, tells_why=False)
MIX = (H100, H100, H100, H200, H200, A100, MI300, MI300, MI250, H100)


@dataclass(frozen=True)
class Job:
    number: int
    nodes: list[int]
    ticks: slice


class World:
    def __init__(self, seed: int, num_nodes: int, num_ticks: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.num_ticks = num_ticks
        self.names = [f"node-{n:03}" for n in range(num_nodes)]
        self.models = [MIX[n * len(MIX) // num_nodes] for n in range(num_nodes)]

        def filled(value: float, *devices: int) -> np.ndarray:
            return np.full((num_nodes, *devices, num_ticks), value, np.float32)

        # By node, GPU and tick.
        self.demand = filled(0, GPUS)  # power at full clock, as a share of the board's limit
        self.activity = filled(0, GPUS)
        self.limit = filled(1, GPUS)
        self.heat, self.brake, self.stuck = (filled(0, GPUS) for _ in range(3))  # clock lost
        self.pcie_errors, self.link_errors = filled(0.001, GPUS), filled(0.002, GPUS)
        self.width = filled(16, GPUS)
        self.ecc, self.remap_failed, self.unhealthy, self.xid = (filled(0, GPUS) for _ in range(4))
        self.gone, self.blank = filled(0, GPUS), filled(0, GPUS)
        # By node, port and tick.
        ports = len(PORTS)
        self.packets, self.flaps, self.up = filled(0, ports), filled(0, ports), filled(1, ports)
        self.loss, self.retransmits = filled(1e-6, ports), filled(1e-4, ports)
        self.symbol_errors, self.speed = filled(0.001, ports), filled(5e10, ports)
        self.packets[:, 0] = rng.uniform(150, 900, (num_nodes, 1))
        self.speed[:, 0], self.up[:, -1] = 1.25e10, 0
        self.strays = rng.uniform(0, 4)  # frames a second that every Ethernet port drops
        # By node and tick.
        self.room = filled(0)  # °C above the usual
        self.pace = filled(1)  # below 1 while its job waits for a straggler
        self.work = filled(-1)  # its job's number
        self.gpus_dark, self.host_dark = filled(0), filled(0)  # the scrape fails
        self.restarts = filled(0)  # the GPU exporter begins anew

        self.jobs: list[Job] = []
        numbers = count()
        for model in dict.fromkeys(MIX):
            free = [n for n in range(num_nodes) if self.models[n] is model]
            while free:
                size = rng.choice(JOB_SIZES)
                nodes, free = free[:size], free[size:]
                self._schedule(nodes, numbers)

    def has_port(self, node: int, port: int) -> bool:
        return port == 0 or self.models[node].rdma

    def data_ports(self, node: int) -> list[int]:
        return [1, 2] if self.models[node].rdma else [0]

    def running(self, tick: int) -> list[frozenset[str]]:
        jobs = (job for job in self.jobs if job.ticks.start <= tick < job.ticks.stop)
        return [frozenset(self.names[node] for node in job.nodes) for job in jobs]

    def _schedule(self, nodes: list[int], numbers: count) -> None:
        """One job after another, with the nodes idle in between."""
        start = -self.rng.integers(30 * MINUTE)
        while start < self.num_ticks:
            stop = start + self.rng.integers(35 * MINUTE, 240 * MINUTE)
            job = Job(next(numbers), nodes, slice(max(0, start), min(stop, self.num_ticks)))
            self.jobs.append(job)
            self._run(job, np.arange(job.ticks.start, job.ticks.stop) - start)
            start = stop + self.rng.integers(1, 15 * MINUTE)

    def _run(self, job: Job, age: np.ndarray) -> None:
        rng, nodes, ticks = self.rng, job.nodes, job.ticks

        def phase(every: tuple[int, int], lasts: tuple[int, int]) -> np.ndarray:
            period = rng.integers(*every) * MINUTE
            return age % period >= period - rng.integers(*lasts)

        paused = (age < rng.integers(1, 4 * MINUTE)) | phase((10, 60), (1, 2 * MINUTE + 1))
        evaluating = phase((20, 90), (MINUTE, 8 * MINUTE))
        load = rng.uniform(0.55, 1.35)
        stages = rng.uniform(0.6, 1, len(nodes)) if rng.random() < 0.3 else np.ones(len(nodes))
        demand = np.outer(stages, np.where(evaluating, 0.6 * load, load))
        if rng.random() < 0.3:  # one node evaluates, and the others spin in a collective
            demand[0, evaluating], demand[1:, evaluating] = 1.3, 0.22
        busy = rng.uniform(0.45, 0.85) if rng.random() < 0.15 else 0.99  # short of input, or not
        self.demand[nodes, :, ticks] = (demand * busy * ~paused)[:, None]
        self.activity[nodes, :, ticks] = busy * ~paused
        self.work[nodes, ticks] = job.number
        if len(nodes) > 1:
            traffic = 10 ** rng.uniform(4.5, 6) * np.where(evaluating, 0.02, 1) * ~paused
            for port in self.data_ports(nodes[0]):
                self.packets[nodes, port, ticks] += traffic
        self.packets[nodes, 0, ticks] += 10 ** rng.uniform(3, 4.5) * np.where(paused, 5, 1)

"""The faults that every system suffers."""

import itertools
import random
from dataclasses import dataclass

from benchmarks.workloads.goodput.task import WORKERS

# No SIGSTOP, which would flatter Trimtab: it sees one at once, and torchrun waits 30 s for it.
KINDS = CRASH, LOST_NODE, HANG = "crash", "lost node", "hang"
WARM_STEPS = 3
PERIOD = 5  # steps; odd, so that faults take turns to find a save of every second step old or new


@dataclass(frozen=True)
class Fault:
    steps: int
    """It strikes once the job has first taken so many."""
    moment: float
    """How much of the next step has passed."""
    kind: str
    rank: int


def draw(rounds: int) -> list[Fault]:
    """A fault of each kind in each round. Each kind's moments are spread evenly over a step."""
    chance, moments = random.Random(0), [(n + 0.5) / rounds for n in range(rounds)]
    orders = {kind: chance.sample(moments, rounds) for kind in KINDS}
    return [
        Fault(WARM_STEPS + n * PERIOD, orders[kind][turn], kind, (n + 1) % WORKERS)
        for n, (turn, kind) in enumerate(itertools.product(range(rounds), KINDS))
    ]

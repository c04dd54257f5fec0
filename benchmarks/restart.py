"""Warm restart beside `torchrun --max-restarts`, on one unchanged script; and the agent's size."""

import os
import signal
import time
from collections.abc import Iterator

from benchmarks import jobs
from benchmarks.figures import Figure
from benchmarks.journal import Journal

WORKERS, VICTIM, TRIALS = 4, 2, 5
SCRIPT = ["-m", "benchmarks.workloads.script"]


def measure() -> Iterator[Figure]:
    with (
        jobs.scratch() as folder,
        jobs.started(jobs.torchrun([*SCRIPT, folder], WORKERS), folder),
    ):
        cold = Figure("torchrun: SIGKILL to a step on all ranks", _kills(Journal(folder)), "s")
    yield cold
    with jobs.scratch() as folder:
        checkpoint = {"path": str(folder / "checkpoints")}
        command = jobs.trimtab_run([*SCRIPT, folder], folder, nodes=WORKERS, checkpoint=checkpoint)
        with jobs.started(command, folder) as run:
            warm = Figure("Trimtab: SIGKILL to a step on all ranks", _kills(Journal(folder)), "s")
            agents = [jobs.megabytes(agent.pid) for agent in run.children()]
    yield warm
    yield Figure("torchrun's time over Trimtab's", [cold.value / warm.value], "x", at_least=5)
    yield Figure("agent: peak resident memory", agents, "MB", at_most=60)


def _kills(journal: Journal) -> list[float]:
    return [_kill_once(journal, at_step=10 * trial + 14) for trial in range(TRIALS)]


def _kill_once(journal: Journal, at_step: int) -> float:
    [victim] = journal.wait(lambda event: event["rank"] == VICTIM and event["step"] == at_step)
    killed = time.monotonic()
    os.kill(victim["pid"], signal.SIGKILL)
    steps = journal.wait(lambda event: event["attempt"] > victim["attempt"], count=WORKERS)
    return float(steps[-1]["time"] - killed)

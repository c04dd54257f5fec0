"""Warm restarts beside cold ones, of a plain script and of a Trainer's; and the agent's size."""

import os
import signal
import time
from collections.abc import Generator, Iterator

from benchmarks import jobs
from benchmarks.figures import Figure
from benchmarks.journal import Journal
from trimtab.pod.ipc import TEMPLATE_NAME

WORKERS, VICTIM, TRIALS = 4, 2, 5
SCRIPT = ["-m", "benchmarks.workloads.script"]
TRAINER = ["-m", "benchmarks.workloads.trainer"]
TRAINER_WORKERS, TRAINER_TRIALS = 2, 3


def measure() -> Iterator[Figure]:
    yield from plain_script()
    yield from trainer()


def plain_script() -> Iterator[Figure]:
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


def trainer() -> Iterator[Figure]:
    cold = yield from _trainer(warm=False)
    warm = yield from _trainer(warm=True)
    yield Figure("Trainer: the cold time over the warm", [cold / warm], "x", at_least=5)


def _trainer(warm: bool) -> Generator[Figure, None, float]:
    """Kill a worker of a job that has trained for a while, as most have when a fault comes."""
    name = f"Trainer, {'warm' if warm else 'cold'}"
    with jobs.scratch() as folder:
        spec = {"checkpoint": {"path": str(folder / "checkpoints")}, "warmRestart": warm}
        command = jobs.trimtab_run(
            [*TRAINER, folder], folder, nodes=1, processesPerNode=TRAINER_WORKERS, **spec
        )
        with jobs.started(command, folder) as run:
            journal, log = Journal(folder), folder / "output.log"
            journal.until(lambda: not warm or "more modules imported" in log.read_text())
            journal.wait(lambda event: event["step"] > 0)
            seconds = []
            for _ in range(TRAINER_TRIALS):
                step = journal.read()[-1]["step"] // 10 * 10 + 24  # between two saves
                seconds.append(_kill_once(journal, step, 1, TRAINER_WORKERS))
            first = {each["pid"]: each for each in reversed(journal.read()) if each["attempt"]}
            templates = [p for p in run.children(recursive=True) if p.name() == TEMPLATE_NAME]
            sizes = [each.memory_full_info().pss * 1e-6 for each in templates]
    yield (figure := Figure(f"{name}: SIGKILL to a step on all ranks", seconds, "s"))
    yield Figure(f"{name}: a worker's CPU time until then", [e["cpu"] for e in first.values()], "s")
    if warm:
        yield Figure(f"{name}: the template's share of memory (PSS)", sizes, "MB")
    return figure.value


def _kills(journal: Journal) -> list[float]:
    return [_kill_once(journal, at_step=10 * trial + 14) for trial in range(TRIALS)]


def _kill_once(journal: Journal, at_step: int, rank: int = VICTIM, workers: int = WORKERS) -> float:
    [victim] = journal.wait(lambda event: event["rank"] == rank and event["step"] == at_step)
    killed = time.monotonic()
    os.kill(victim["pid"], signal.SIGKILL)
    steps = journal.wait(lambda event: event["attempt"] > victim["attempt"], count=workers)
    return float(steps[-1]["time"] - killed)

"""Run one system through the faults, alone on the machine."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import jobs
from benchmarks.goodput import schedule
from benchmarks.goodput.progress import Progress
from benchmarks.goodput.schedule import Fault
from benchmarks.goodput.systems import Launch
from benchmarks.journal import Event, Journal
from benchmarks.workloads.faults import HANG
from benchmarks.workloads.goodput import storage
from benchmarks.workloads.goodput.task import CHECKPOINTS, WORKERS, Task

_PATIENCE_SECONDS = 75  # for a step that the job has not taken before


@dataclass(frozen=True)
class Result:
    progress: Progress
    struck: list[float]  # on the journal's clock
    save_seconds: list[float]  # for which each of torchrun's saves blocked a rank
    bytes_moved: int
    weights: list[Path]


@dataclass(frozen=True)
class Job:
    launcher: psutil.Process
    journal: Journal

    def commit(self, steps: int, rank: int = 0) -> Event:
        """Wait until that rank has taken so many steps, and return its first such commit."""
        wanted = {"event": "commit", "steps": steps, "rank": rank}.items()
        return self.journal.wait(lambda each: wanted <= each.items(), timeout=_PATIENCE_SECONDS)[0]

    def strike(self, fault: Fault, step_seconds: float) -> float:
        commit = self.commit(fault.steps, fault.rank)
        victims = [worker := psutil.Process(commit["pid"])]
        if fault.kind == schedule.LOST_NODE:  # all that runs there for the job, with its memory
            line = [worker, *worker.parents()]
            top = line[line.index(self.launcher) - 1]
            victims = [top, *top.children(recursive=True)]
        time.sleep(max(commit["time"] + fault.moment * step_seconds - time.monotonic(), 0))
        struck = time.monotonic()
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(HANG) if fault.kind == schedule.HANG else victim.kill()
        return struck


@contextlib.contextmanager
def started(launch: Launch, task: Task, folder: Path) -> Iterator[Job]:
    task.write(folder)
    path = os.pathsep.join(map(str, (jobs.ROOT, jobs.PEERS)))
    with jobs.started(launch(folder), folder, PYTHONPATH=path) as launcher:
        yield Job(launcher, Journal(folder))


def run(launch: Launch, task: Task, faults: Sequence[Fault], folder: Path) -> Result:
    struck, due = [], {fault.steps: fault for fault in faults}
    with started(launch, task, folder) as job:
        for steps in range(1, task.steps + 1):
            if steps in due:
                struck.append(job.strike(due[steps], task.step_seconds))
            job.commit(steps)
        moved = storage.bytes_moved(folder / CHECKPOINTS)
        weights = job.journal.wait(lambda each: each["event"] == "weights", WORKERS)
    events = job.journal.read()
    saves = [each["seconds"] for each in events if each["event"] == "save"]
    files = [Path(each["file"]) for each in weights]
    return Result(Progress(events, task.step_seconds), struck, saves, moved, files)

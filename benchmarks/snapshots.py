"""What a mirrored snapshot of every step costs the goodput race's job, in time and in memory."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import jobs
from benchmarks.figures import Figure
from benchmarks.goodput import race, systems
from benchmarks.workloads.goodput.task import WORKERS, Task

WARM_STEPS = 3  # the first two snapshots also pay for new pages


def measure() -> Iterator[Figure]:
    yield from compare(Task(steps=0), steps=int(os.environ.get("TRIMTAB_SNAPSHOTS_STEPS", 5)))


def compare(task: Task, steps: int) -> Iterator[Figure]:
    seconds, peak, status = _run(task, "EveryStep", steps)
    # Or the figures would be those of a job that has quietly gone without.
    mirrored = status.get("active") and status.get("mirrored") and status.get("period") == 1
    yield Figure("every step is mirrored, by the job's status", [bool(mirrored)], at_least=1)
    own = task.state_bytes / WORKERS
    yield Figure("a rank's own state", [own / 1e6], "MB")
    yield Figure("the most memory for snapshots in a pod, by the kernel", [peak / 1e6], "MB")
    yield Figure("that over a rank's own state", [peak / own], "x", at_most=4.2)
    yield Figure("a simulated step with a snapshot", seconds, "s")
    without, _, _ = _run(task, "Disabled", steps)
    yield Figure("a simulated step without", without, "s")
    yield Figure("the mean with over that without", [sum(seconds) / sum(without)], "x", None, 1.03)


def _run(task: Task, mode: str, steps: int) -> tuple[list[float], int, dict]:
    """The seconds of each step, the most bytes in one pod's memfds, and `status.snapshots`."""
    launch = functools.partial(systems.managed, remediation={"snapshots": mode})
    with jobs.scratch() as folder, race.started(launch, task, folder) as job:
        times, peak = [], 0
        for step in range(1, WARM_STEPS + steps + 1):
            times.append(job.commit(step)["time"])
            peak = max(peak, *map(_memfd_bytes, job.launcher.children()))
        status = json.loads((folder / "status.json").read_text()).get("snapshots") or {}
    return [times[n] - times[n - 1] for n in range(WARM_STEPS, len(times))], peak, status


def _memfd_bytes(agent: psutil.Process) -> int:
    """The size of all the memfds that a pod's processes have open, each counted once."""
    sizes = {}
    for process in (agent, *agent.children(recursive=True)):
        for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith("/memfd:"):
                    stat = descriptor.stat()
                    sizes[stat.st_ino] = stat.st_size
    return sum(sizes.values())

"""How each system is started."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import jobs
from benchmarks.workloads.goodput.task import CHECKPOINTS, LATE_SECONDS, WORKERS, Task

Launch = Callable[[Path], Sequence[object]]  # the command, given a folder that holds the task
_PACKAGE = "benchmarks.workloads.goodput"


def managed(folder: Path, **spec: object) -> Sequence[object]:
    """With Trimtab's defaults, tuning included, but for `spec`."""
    arguments = ["-m", f"{_PACKAGE}.managed", folder]
    return jobs.trimtab_run(arguments, folder, nodes=WORKERS, tuning={}, **spec)


def trimtab(folder: Path) -> Sequence[object]:
    """The peers get a new node at once, hence the spare. `hangTimeout` includes the step."""
    hang_seconds = round(Task.read(folder).step_seconds + LATE_SECONDS)
    return managed(
        folder,
        spares=1,
        checkpoint={"path": str(folder / CHECKPOINTS)},
        remediation={"hangTimeout": f"{hang_seconds}s"},
    )


def torchrun(folder: Path) -> Sequence[object]:
    return [sys.executable, "-m", f"{_PACKAGE}.peer_torchrun", folder]


def torchft(folder: Path) -> Sequence[object]:
    return [sys.executable, "-m", f"{_PACKAGE}.peer_torchft", folder]

"""What launchers and workers say to the agent, over a Unix socket inside the pod.

All three come from one copy of the package, so these messages need no compatibility. Each carries
its Plan's number, since it may arrive after that Plan's workers were stopped.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from trimtab.protocol import Level, Plan, Saves, Timing, WorkerReport, encode
from trimtab.protocol.ledger import Spent
from trimtab.protocol.tuning import Profile

SOCKET_VARIABLE = "TRIMTAB_SOCKET"
PLAN_VARIABLE = "TRIMTAB_PLAN"
LATE_VARIABLE = "TRIMTAB_LATE"  # set for a worker that starts while an Elastic group trains
ACTIVITY_SECONDS = 0.25  # the least between one sender's `Activity` messages
_READ_SECONDS = 2.0


@dataclass(frozen=True)
class Ready:
    """A launcher can start workers."""

    nested: bool


@dataclass(frozen=True)
class Start:
    """The one message that the agent sends, to a launcher."""

    plan: Plan
    node_rank: int
    local_ranks: tuple[int, ...] | None = None  # of the workers to start, if not all
    surplus: tuple[int, ...] = ()  # the ranks whose exit codes do not count


@dataclass(frozen=True)
class Spawned:
    plan: int
    pids: tuple[int, ...]
    ranks: tuple[int, ...] = ()  # empty for a wrapper
    local_ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Exited:
    plan: int
    pid: int
    code: int  # negative for a signal
    stderr: str


@dataclass(frozen=True)
class Raised:
    """A worker's script ended with an exception. Its process may take a while longer to exit."""

    plan: int
    rank: int
    summary: str
    traceback: str


@dataclass(frozen=True)
class StoreDied:
    plan: int
    code: int


@dataclass(frozen=True)
class Exiting:
    """A worker's script called `sys.exit` to fail. Its process, too, may exit after its peers."""

    plan: int
    rank: int
    code: int
    reason: str  # its message, or the exception that it was handling


@dataclass(frozen=True)
class Doomed:
    """A script is ending after an `errors.Fatal`."""

    plan: int
    rank: int
    summary: str
    traceback: str
    certain: bool  # else it counts only if the exit code is not 0


@dataclass(frozen=True)
class KeptOut:
    """A worker that started late is blocked in, or has failed in, a call of torch.distributed."""

    plan: int
    local_rank: int
    call: str


@dataclass(frozen=True)
class Activity:
    plan: int
    collective: bool  # else it is output


@dataclass(frozen=True)
class Beat:
    """From a worker that uses Trimtab's loops, several times a second. It gets Plans in return."""

    local_rank: int
    level: Level
    worker: WorkerReport
    patience: float  # it is late if no other beat follows within so many seconds
    terminated: bool = False
    step: int | None = None
    saves: Saves | None = None
    timing: Timing | None = None
    profile: Profile | None = None
    same_profile: bool = False  # as in its last beat, and so left out
    spent: Spent | None = None  # since this process began
    spent_until: float = 0.0  # on the monotonic clock, which a pod's processes share


@contextlib.contextmanager
def address() -> Iterator[str]:
    """A short name for the agent's socket, whose path may exceed the 107 bytes of an address."""
    folder, name = os.path.split(os.environ[SOCKET_VARIABLE])
    descriptor = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def connect() -> socket.socket:
    with address() as path, socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        return socket.socket(fileno=connection.detach())


def tell(message: object) -> None:
    """Send one message, and wait until it is read, so that news of an exit cannot overtake it."""
    with contextlib.suppress(OSError), connect() as agent:
        agent.settimeout(_READ_SECONDS)
        agent.sendall(encode(message))
        agent.shutdown(socket.SHUT_WR)
        agent.recv(1)

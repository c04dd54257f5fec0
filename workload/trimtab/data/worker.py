"""The life of one loader process: it answers each span from the pool with a batch or a Failure."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

# These reach the whole process group. The trainer decides when to stop, and needs data until then.
IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_PARENT_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Failure:
    """What a fetch raised, with the traceback that pickling would lose."""

    error: Exception
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Call it while handling `error`."""
        trace = traceback.format_exc()
        try:
            return cls(ForkingPickler.loads(ForkingPickler.dumps(error)), trace)
        except Exception:  # Many exceptions do not survive pickling.
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)


def serve(fetch: Callable[[range], Any], connection: Connection) -> None:
    """Answer in the order asked, until killed. Start it with IGNORED_SIGNALS blocked."""
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(_answer(fetch, connection.recv()))


def _answer(fetch: Callable[[range], Any], span: range) -> memoryview:
    # torch has taught this pickler to pass tensors in shared memory.
    try:
        return ForkingPickler.dumps(fetch(span))
    except Exception as error:
        return ForkingPickler.dumps(Failure.of(error))


def _exit_with_parent() -> None:
    # Not PR_SET_PDEATHSIG, which fires when the *thread* that made the loader ends. `join` wakes
    # at once, unless another of the parent's children holds its pipe open: hence the polling.
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == parent.pid:
        parent.join(_PARENT_POLL_SECONDS)
    os._exit(0)

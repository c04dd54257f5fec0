"""The life of one loader process: it answers each span from the pool with a batch or a Failure."""

import multiprocessing
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from trimtab.data.channel import Channel
from trimtab.data.fetch import Fetcher
from trimtab.data.meter import Cost
from trimtab.data.parcel import pack
from trimtab.data.snapshot import Snapshot

PARENT_POLL_SECONDS = 0.2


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


class Unfit(Exception):
    """The dataset cannot be read with workers other than the script's own. The text says why."""


def serve(fetch: Fetcher, channel: Channel, added: bool) -> None:
    """Answer in the order asked, until killed. A worker is `added` if the script did not ask."""
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    read = _Wary(fetch) if added else fetch
    with suppress(EOFError, ConnectionError):
        while True:
            _answer(fetch, read, channel.receive()[0], channel)


class _Wary:
    """Withholds a batch whose reading changed the dataset, since no other copy would know."""

    def __init__(self, fetch: Fetcher) -> None:
        self._fetch = fetch
        self._snapshot = Snapshot(dataset=fetch.dataset, collate_fn=fetch.collate_fn)
        self._first = True

    def __call__(self, span: range) -> Any:
        first, self._first = self._first, False
        if first:
            # One read more than the trainer has made, so that hidden state shows in the batch.
            self._fetch.sample(span.start)
        batch = self._fetch(span)
        if change := self._snapshot.settle() if first else self._snapshot.change():
            raise Unfit(f"reading changes {change}")
        return batch


def _answer(fetch: Fetcher, read: Callable[[range], Any], span: range, channel: Channel) -> None:
    began, cpu = time.perf_counter(), time.process_time()
    try:
        parcel, file = pack(read(span))
    except Exception as error:
        channel.send((Failure.of(error), None))
        return
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    cost = Cost(len(span), seconds, cpu, parcel.size, fetch.collates_randomly)
    channel.send((parcel, cost), file.fileno() if file else None)
    if file:
        file.close()


def parent_lives() -> bool:
    # Not PR_SET_PDEATHSIG, which fires when the *thread* that made the loader ends. The parent's
    # sentinel wakes at once, unless another of its children holds the pipe open: hence the polling.
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive() and os.getppid() == parent.pid


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    while parent and parent_lives():
        parent.join(PARENT_POLL_SECONDS)
    os._exit(0)

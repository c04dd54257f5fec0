"""The main loop of a loader worker, which answers each span with a batch or a `FetchFailure`.

The fork server calls `serve` in each process that it forks.
"""

import multiprocessing
import os
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from trimtab.data.fetch import FetchCost, Fetcher
from trimtab.data.mutation.files import Files, FileWatcher
from trimtab.data.mutation.fingerprint import Fingerprint, Fingerprinter
from trimtab.data.workers.transport import Channel, pack

PARENT_POLL_SECONDS = 0.2


class FetchFailure(NamedTuple):
    """What a fetch raised, with the traceback that pickling would lose."""

    error: Exception
    trace: str

    @classmethod
    def of(cls, error: Exception) -> "FetchFailure":
        """Wrap `error`. Call it inside the `except` block, where the traceback is known."""
        trace = traceback.format_exc()
        try:
            return cls(ForkingPickler.loads(ForkingPickler.dumps(error)), trace)
        except Exception:  # Many exceptions do not survive pickling.
            return cls(RuntimeError(f"{type(error).__name__}: {error}"), trace)


class UnusableWorkers(Exception):
    """The dataset cannot be read with workers other than the script's own. The text says why."""


class DatasetChanged(UnusableWorkers):
    """The workers' copies differ from the dataset. The text names the part, not its contents."""


class Provenance(NamedTuple):
    """What an added worker read a batch from, so that the trainer can tell whether it is stale."""

    fingerprint: Fingerprint  # of its copy of the dataset
    files: Files


def serve(
    fetch: Fetcher, fingerprinter: Fingerprinter, channel: Channel, budget: float | None
) -> None:
    """Answer requests in order, until killed. Only an added worker has a fingerprint `budget`."""
    torch.set_num_threads(1)
    end_with_parent()
    checked = None if budget is None else _CheckedReader(fetch, fingerprinter, budget)
    with suppress(EOFError, ConnectionError):
        while True:
            span, _ = channel.receive()
            _answer(span, channel, fetch, checked)


class _CheckedReader:
    """Reads for an added worker, and records what each batch was read from.

    It withholds a batch whose reading changed the dataset, since no other copy has that change.
    """

    def __init__(self, fetch: Fetcher, fingerprinter: Fingerprinter, budget: float) -> None:
        self._fetch, self._fingerprinter, self._budget = fetch, fingerprinter, budget
        self._before: Fingerprint | None = None
        self._watcher = FileWatcher()

    def read(self, span: range) -> tuple[Any, Provenance]:
        # A first read may fill something in, such as a file that is opened lazily. It is repeated.
        first = self._before is None
        if self._before is None:
            self._before = self._fingerprinter.take(self._budget)
            # One read more than the trainer has made, so that hidden state shows in the batch.
            self._fetch.sample(span.start)
        with self._watcher.watch() as files:
            batch = self._fetch(span)
        after = self._fingerprinter.take(self._budget)
        change, self._before = after.difference(self._before), after
        if change and not first:
            raise DatasetChanged(f"{change} changed while a worker read a batch")
        return self.read(span) if change else (batch, Provenance(after, files))


def _answer(span: range, channel: Channel, fetch: Fetcher, checked: _CheckedReader | None) -> None:
    began, cpu = time.perf_counter(), time.process_time()
    try:
        batch, provenance = checked.read(span) if checked else (fetch(span), None)
        shared, file = pack(batch)
    except Exception as error:
        channel.send((FetchFailure.of(error), None, None))
        return
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    cost = FetchCost(len(span), seconds, cpu, shared.size, fetch.collates_randomly)
    channel.send((shared, cost, provenance), file.fileno() if file else None)
    if file:
        file.close()


def is_parent_alive() -> bool:
    # Not PR_SET_PDEATHSIG, which fires when the *thread* that made the loader ends. The parent's
    # sentinel wakes at once, unless another of its children holds the pipe open: hence the polling.
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive() and os.getppid() == parent.pid


def end_with_parent() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    while parent and is_parent_alive():
        parent.join(PARENT_POLL_SECONDS)
    os._exit(0)

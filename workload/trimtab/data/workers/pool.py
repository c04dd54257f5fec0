"""`WorkerPool`: the trainer's side of loader workers that stay alive and read ahead.

All workers have the same copy of the dataset, so a batch depends on its span of positions alone,
and results are filed by span. torch's DataLoader does not fit: it delivers in a fixed order, and
its workers die of SIGTERM. The pool runs no thread in the trainer. A `BatchProvider` owns it.

Workers read ahead for the layout of micro-batches that was last asked for.
"""

import os
import select
import signal
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from trimtab.data.fetch import FetchCosts
from trimtab.data.workers.forkserver import ForkServer
from trimtab.data.workers.process import FetchFailure, Provenance, UnusableWorkers
from trimtab.data.workers.transport import Channel

PREFETCH = 2
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 5.0
# An added worker counts as deadlocked after the longer of this time and so many slowest fetches.
_MIN_TIMEOUT_SECONDS = 5.0
_TIMEOUT_FETCHES = 10


class WorkerTraceback(Exception):
    """The `__cause__` of an error that was raised in a worker. Its text is the traceback there."""


class FetchResult(NamedTuple):
    """A worker's answer for one span."""

    batch: Any  # or a `FetchFailure`, which `take` raises
    provenance: Provenance | None  # Only an added worker sends one.


@dataclass
class _WorkerHandle:
    """The trainer's record of one worker."""

    number: int
    channel: Channel
    added: bool  # by tuning, and not asked for by the script
    # A worker that is added beside the script's own first repeats one of their reads. If that
    # changes the dataset it is removed, and they have read just what they would have without it.
    unproven: bool
    queue: deque[range] = field(default_factory=deque)
    answered: bool = False

    def request(self, span: range) -> None:
        self.queue.append(span)
        with suppress(ConnectionError):  # The next collection reports the death.
            self.channel.send(span)


class WorkerPool:
    """Workers that each read up to `prefetch` micro-batches ahead. It starts with none.

    The first `requested` are the script's own, and their errors are raised to the script. Anything
    that goes wrong in the others raises `UnusableWorkers`.
    """

    def __init__(self, server: ForkServer, costs: FetchCosts, requested: int = 0) -> None:
        self.server = server
        self.ready: dict[range, FetchResult] = {}
        self._prefetch = PREFETCH
        self._requested, self._costs = requested, costs
        self._workers: list[_WorkerHandle] = []
        self._wanted: list[range] = []
        self._poll = select.poll()
        self._poll.register(server.channel, select.POLLIN)

    def __len__(self) -> int:
        return len(self._workers)

    def resize(self, workers: int, budget: float = 0.0) -> None:
        """Fork or kill workers. An added worker may spend `budget` seconds on a fingerprint."""
        while len(self) < workers:
            added = len(self) >= self._requested
            number, channel = self.server.fork(budget if added else None)
            unproven = added and self._requested > 0
            self._workers.append(_WorkerHandle(number, channel, added, unproven))
            self._poll.register(channel, select.POLLIN)
        while len(self) > workers:
            worker = self._workers.pop()
            self.server.kill(worker.number)
            self._poll.unregister(worker.channel)
            worker.channel.close()
        if not workers:
            self.ready, self._wanted = {}, []

    def finish(self) -> None:
        """Let workers end the reads that they began, as a DataLoader does: one may fill a cache."""
        self._wanted, deadline = [], time.monotonic() + _EXIT_SECONDS
        with suppress(UnusableWorkers, RuntimeError):  # One has died, which no longer matters.
            while any(worker.queue for worker in self._workers) and time.monotonic() < deadline:
                self._advance(_POLL_SECONDS)

    def close(self) -> None:
        self.resize(0)
        self.server.close()

    def oldest_pid(self) -> int | None:
        """Return the process id of the oldest worker that has read something, if any has."""
        busy = (worker for worker in self._workers if worker.answered)
        return next((self.server.status(worker.number).pid for worker in busy), None)

    def schedule(self, spans: Iterable[range], prefetch: int) -> None:
        """Start on the first few of `spans`, and drop all other work."""
        self._prefetch = prefetch
        # When tuning narrows the window it closes step by step, so that nothing is read twice.
        self._wanted = list(islice(spans, max(1 + prefetch * len(self), len(self._wanted))))
        self._advance(timeout=0)

    def take(self) -> FetchResult:
        """Wait for the first scheduled span and return its result, or raise its error."""
        span, waited = self._wanted[0], 0.0
        while span not in self.ready:
            # Counted in polls, so that time for which the whole job was stopped is left out.
            waited += 0.0 if self._advance(_POLL_SECONDS) else _POLL_SECONDS
            if waited > self._timeout_seconds() and self._waits_for_added(span):
                raise UnusableWorkers(f"a worker gave no batch in {waited:.0f} s")
        result = self.ready.pop(self._wanted.pop(0))
        if isinstance(failure := result.batch, FetchFailure):
            raise failure.error from WorkerTraceback(f"in a data loader worker\n{failure.trace}")
        return result

    def peek(self, span: range) -> Any:
        """Return a scheduled span's batch without taking it, or None if it has not come."""
        self._advance(timeout=0)
        result = self.ready.get(span)
        return None if result is None or isinstance(result.batch, FetchFailure) else result.batch

    def _timeout_seconds(self) -> float:
        if self._costs.longest_seconds is None:
            return float("inf")
        # Workers may all be sharing one CPU, or one disk.
        fetches = _TIMEOUT_FETCHES + 2 * len(self)
        return max(_MIN_TIMEOUT_SECONDS, fetches * self._costs.longest_seconds)

    def _waits_for_added(self, span: range) -> bool:
        working = [worker for worker in self._workers if not worker.unproven]
        holders = [worker for worker in working if span in worker.queue] or working
        return all(worker.added for worker in holders)

    def _advance(self, timeout: float) -> bool:
        """Receive results and hand out work. Return False if none came in `timeout` seconds."""
        events = self._poll.poll(timeout * 1000)
        any_came = bool(events)
        while events:
            self._collect({descriptor for descriptor, _ in events})
            events = self._poll.poll(0)
        self.ready = {span: self.ready[span] for span in self._wanted if span in self.ready}
        self._dispatch()
        return any_came

    def _collect(self, readable: set[int]) -> None:
        if server_spoke := self.server.channel.fileno() in readable:
            self.server.receive_status()
        for worker in self._workers:
            if worker.channel.fileno() in readable:
                self._receive(worker)
            elif server_spoke and self.server.has_ended(worker.number):
                raise self._death_error(worker)  # A child of its own holds its channel open.

    def _receive(self, worker: _WorkerHandle) -> None:
        try:
            (result, cost, provenance), descriptor = worker.channel.receive()
        except (EOFError, OSError) as error:
            raise self._death_error(worker) from error
        span, worker.answered = worker.queue.popleft(), True
        try:
            if cost:
                self._costs.add(cost)
                result = result.open(descriptor)
        except Exception as error:
            result = FetchFailure.of(error)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        if worker.added and isinstance(result, FetchFailure):
            if isinstance(result.error, UnusableWorkers):
                raise result.error
            raise UnusableWorkers(f"a worker raised {type(result.error).__name__}: {result.error}")
        if not worker.unproven:
            self.ready[span] = FetchResult(result, provenance)
        worker.unproven = False

    def _dispatch(self) -> None:
        """Give spans that nobody has started, most urgent first, to the least busy workers."""
        for worker in self._workers:
            if worker.unproven and self._wanted and not worker.queue:
                worker.request(self._wanted[0])
        working = [worker for worker in self._workers if not worker.unproven]
        started = set(self.ready).union(*(worker.queue for worker in working))
        for span in self._wanted:
            if span not in started:
                worker = min(working, key=lambda worker: len(worker.queue))
                if len(worker.queue) >= self._prefetch:
                    return
                worker.request(span)

    def _death_error(self, worker: _WorkerHandle) -> Exception:
        kind = UnusableWorkers if worker.added else RuntimeError
        return kind(describe_death(self.server, worker.number))


def describe_death(server: ForkServer, number: int) -> str:
    """Return how a worker has ended, whose channel has closed."""
    pid, code = server.status(number, _EXIT_SECONDS)
    code = code or 0
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    hint = {
        -signal.SIGKILL.value: "; the pod may be out of memory",
        -signal.SIGBUS.value: "; /dev/shm may be full",
    }.get(code, "")
    text = f"data loader worker {pid} died with {how}{hint}"
    return text if pid else "a data loader worker could not be forked"

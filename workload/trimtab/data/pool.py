"""Loader processes that stay warm, and fetch ahead.

A batch depends on its span of positions alone, so results are filed by span and a prefetch can be
useless but never wrong. torch's DataLoader does not fit: it delivers in a fixed order, and its
workers die of SIGTERM. The pool runs no thread in the training process.
"""

import os
import select
import signal
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from trimtab.data.channel import Channel
from trimtab.data.fetch import Fetcher
from trimtab.data.meter import Costs
from trimtab.data.nursery import Nursery
from trimtab.data.worker import Failure, Unfit

PREFETCH = 2
_POLL_SECONDS = 0.25
_EXIT_SECONDS = 5.0
# An added worker is taken for deadlocked after this, or after so many of the longest fetch.
_LEAST_PATIENCE_SECONDS = 5.0
_PATIENCE_FETCHES = 10


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a loader process; its text says where."""


@dataclass
class _Worker:
    """The trainer's end of one loader process."""

    number: int
    channel: Channel
    added: bool
    queue: deque[range] = field(default_factory=deque)
    answered: bool = False


class Pool:
    """Workers, each up to `prefetch` micro-batches ahead of the trainer.

    The first `own` are the script's, and so is whatever goes wrong in them. Whatever goes wrong in
    the others raises Unfit.
    """

    def __init__(self, fetch: Fetcher, own: int, costs: Costs) -> None:
        self.prefetch = PREFETCH
        self.ready: dict[range, Any] = {}
        self._own, self._costs = own, costs
        self._workers: list[_Worker] = []
        self._wanted: list[range] = []
        self._nursery = Nursery(fetch, only_added=not own)
        self.nursery_pid = self._nursery.pid
        self._poll = select.poll()
        self._poll.register(self._nursery.channel, select.POLLIN)
        self.resize(own)

    def __len__(self) -> int:
        return len(self._workers)

    def resize(self, workers: int) -> None:
        while len(self) < workers:
            added = len(self) >= self._own
            self._workers.append(_Worker(*self._nursery.fork(added), added))
            self._poll.register(self._workers[-1].channel, select.POLLIN)
        while len(self) > workers:
            worker = self._workers.pop()
            self._nursery.kill(worker.number)
            self._poll.unregister(worker.channel)
            worker.channel.close()
        if not workers:
            self.ready.clear()

    def close(self) -> None:
        self.resize(0)
        self._nursery.close()

    def oldest_pid(self) -> int | None:
        """Of a worker that has read something."""
        busy = (worker for worker in self._workers if worker.answered)
        return next((self._nursery.fate(worker.number).pid for worker in busy), None)

    def want(self, spans: Iterable[range]) -> None:
        """Start on the first few of these, and drop all other work."""
        self._wanted = list(islice(spans, 1 + self.prefetch * len(self)))
        self._advance(timeout=0)

    def take(self) -> Any:
        """The batch of the first span that is wanted."""
        span, waited = self._wanted[0], 0.0
        while span not in self.ready:
            # Counted in polls, so that time for which the whole job was stopped is left out.
            waited += 0.0 if self._advance(_POLL_SECONDS) else _POLL_SECONDS
            if waited > self._patience() and self._waits_for_added(span):
                raise Unfit(f"a worker gave no batch in {waited:.0f} s")
        result = self.ready.pop(self._wanted.pop(0))
        if isinstance(result, Failure):
            raise result.error from WorkerTraceback(f"in a data loader worker\n{result.trace}")
        return result

    def peek(self, span: range) -> Any:
        """A wanted span's batch if it has come, or else None. It stays to be taken."""
        self._advance(timeout=0)
        result = self.ready.get(span)
        return None if isinstance(result, Failure) else result

    def _patience(self) -> float:
        if self._costs.longest_seconds is None:
            return float("inf")
        # Workers may all be sharing one CPU, or one disk.
        fetches = _PATIENCE_FETCHES + 2 * len(self)
        return max(_LEAST_PATIENCE_SECONDS, fetches * self._costs.longest_seconds)

    def _waits_for_added(self, span: range) -> bool:
        holders = [worker for worker in self._workers if span in worker.queue] or self._workers
        return all(worker.added for worker in holders)

    def _advance(self, timeout: float) -> bool:
        """Take in every answer that has come, and hand out work. False if none came in time."""
        events = self._poll.poll(timeout * 1000)
        any_came = bool(events)
        while events:
            self._collect({descriptor for descriptor, _ in events})
            events = self._poll.poll(0)
        self.ready = {span: self.ready[span] for span in self._wanted if span in self.ready}
        self._dispatch()
        return any_came

    def _collect(self, readable: set[int]) -> None:
        if news := self._nursery.channel.fileno() in readable:
            self._nursery.listen()
        for worker in self._workers:
            if worker.channel.fileno() in readable:
                self._receive(worker)
            elif news and self._nursery.has_ended(worker.number):
                raise self._death(worker)  # A child of its own holds its line open.

    def _receive(self, worker: _Worker) -> None:
        try:
            (result, cost), descriptor = worker.channel.receive()
        except (EOFError, OSError) as error:
            raise self._death(worker) from error
        span, worker.answered = worker.queue.popleft(), True
        try:
            if cost:
                self._costs.add(cost)
                result = result.open(descriptor)
        except Exception as error:
            result = Failure.of(error)
        finally:
            if descriptor is not None:
                os.close(descriptor)
        if worker.added and isinstance(result, Failure):
            error_text = f"a worker raised {type(result.error).__name__}: {result.error}"
            raise result.error if isinstance(result.error, Unfit) else Unfit(error_text)
        self.ready[span] = result

    def _dispatch(self) -> None:
        """Hand out what nobody has started, most urgent first, to whoever has least to do."""
        started = set(self.ready).union(*(worker.queue for worker in self._workers))
        for span in self._wanted:
            if span not in started:
                worker = min(self._workers, key=lambda worker: len(worker.queue))
                if len(worker.queue) >= self.prefetch:
                    return
                worker.queue.append(span)
                with suppress(ConnectionError):  # The next collection reports the death.
                    worker.channel.send(span)

    def _death(self, worker: _Worker) -> Exception:
        pid, code = self._nursery.fate(worker.number, _EXIT_SECONDS)
        code = code or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        hint = {
            -signal.SIGKILL.value: "; the pod may be out of memory",
            -signal.SIGBUS.value: "; /dev/shm may be full",
        }.get(code, "")
        text = f"data loader worker {pid} died with {how}{hint}"
        kind = Unfit if worker.added else RuntimeError
        return kind(text if pid else "a data loader worker could not be forked")

"""Loader processes that stay warm, and fetch ahead.

A batch depends on its span of positions alone, so results are filed by span and a prefetch can be
useless but never wrong. torch's DataLoader does not fit: it delivers in a fixed order, and its
workers die of SIGTERM. The pool runs no thread in the training process.
"""

import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

import torch.multiprocessing

from trimtab.data.worker import IGNORED_SIGNALS, Failure, serve

_LIVENESS_POLL_SECONDS = 1.0
_EXIT_SECONDS = 5.0


class WorkerTraceback(Exception):
    """The cause of an error that was raised in a loader process; its text says where."""


class Pool:
    """`num_workers` processes, each up to `prefetch` micro-batches ahead of the trainer."""

    def __init__(self, fetch: Callable[[range], Any], num_workers: int, prefetch: int = 2) -> None:
        self._prefetch = prefetch
        self._ready: dict[range, Any] = {}
        self._workers: list[_Worker] = []
        # At exit multiprocessing sends its children SIGTERM and waits, which for ours is for ever.
        # Its own finalizers, unlike atexit's, are sure to run before that.
        self.close = Finalize(self, _kill_all, (self._workers,), exitpriority=0)
        for _ in range(num_workers):
            self._workers.append(_Worker(fetch))

    def get(self, span: range, upcoming: Iterable[range]) -> Any:
        """The batch for `span`. Starts on the first of `upcoming`, and drops all other work."""
        wanted = [span, *islice(upcoming, self._prefetch * len(self._workers))]
        self._collect(wanted, timeout=0)
        self._dispatch(wanted)
        while span not in self._ready:
            self._collect(wanted, timeout=_LIVENESS_POLL_SECONDS)
            self._dispatch(wanted)
        result = self._ready.pop(span)
        if isinstance(result, Failure):
            raise result.error from WorkerTraceback(f"in a data loader worker\n{result.trace}")
        return result

    def _collect(self, wanted: list[range], timeout: float) -> None:
        """Take in every answer that has come, waiting up to `timeout` for the first."""
        wait([worker.connection for worker in self._workers], timeout)
        for worker in self._workers:
            worker.require_alive()
            while worker.connection.poll():
                span, result = worker.receive()
                self._ready[span] = result
        self._ready = {span: self._ready[span] for span in wanted if span in self._ready}

    def _dispatch(self, wanted: list[range]) -> None:
        """Hand out what nobody has started, most urgent first, to whoever has least to do."""
        started = set(self._ready).union(*(worker.queue for worker in self._workers))
        for span in wanted:
            if span not in started:
                worker = min(self._workers, key=lambda worker: len(worker.queue))
                if len(worker.queue) >= self._prefetch:
                    return
                worker.send(span)


class _Worker:
    """The trainer's end of one loader process."""

    def __init__(self, fetch: Callable[[range], Any]) -> None:
        # Forking takes a tenth of a second where spawning takes five, and pickles no dataset.
        context = torch.multiprocessing.get_context("fork")
        self.queue: deque[range] = deque()
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(fetch, theirs), daemon=True)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
        try:
            self.process.start()
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, span: range) -> None:
        self.queue.append(span)
        with suppress(ConnectionError):  # The next collection reports the death.
            self.connection.send(span)

    def receive(self) -> tuple[range, Any]:
        try:
            answer = self.connection.recv_bytes()
        except (EOFError, OSError) as error:
            self.process.join(_EXIT_SECONDS)
            raise self._death() from error
        span = self.queue.popleft()
        try:
            return span, ForkingPickler.loads(answer)
        except Exception as error:
            if isinstance(error, EOFError | OSError):  # Tensors are claimed from a live process.
                self.process.join(_EXIT_SECONDS)
                self.require_alive()
            return span, Failure.of(error)

    def require_alive(self) -> None:
        if not self.process.is_alive():
            raise self._death()

    def _death(self) -> RuntimeError:
        code = self.process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        hint = {
            -signal.SIGKILL.value: "; the pod may be out of memory",
            -signal.SIGBUS.value: "; /dev/shm may be full",
        }.get(code, "")
        return RuntimeError(f"data loader worker {self.process.pid} died with {how}{hint}")


def _kill_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join(_EXIT_SECONDS)
        worker.connection.close()

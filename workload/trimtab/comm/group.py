"""The workers of one Plan, and the two collectives that the Elastic loop needs of them."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Interrupted(BaseException):
    """The group broke. Not an `Exception`, so that a script's own handlers let it through."""


class Group(abc.ABC):
    """Collectives are started, and then all waited for at once. Every rank starts the same ones.

    Only `interrupt` may be called from another thread.
    """

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.on_poll: Callable[[], None] = lambda: None  # called often during a wait
        self._timeout = timeout
        self._backend: Any = None
        self._pending: list[dist.Work] = []
        self._lock = threading.Lock()
        self._broken = False

    @property
    def broken(self) -> bool:
        return self._broken

    def check(self) -> None:
        if self._broken:
            raise Interrupted("the group was abandoned")

    def poll(self) -> None:
        self.on_poll()
        self.check()

    def connect(self, store: dist.Store) -> None:
        """Wait for all ranks. It cannot always be woken, so it belongs on a thread of its own."""
        backend = self._connect(store)
        with self._lock:
            self._backend = backend
            if self._broken:
                self._abort()

    def sum(self, tensor: Tensor) -> None:
        """Start to replace `tensor` with its sum over all ranks."""
        if self.size > 1:
            options = dist.AllreduceOptions()
            options.timeout = self._timeout
            with self._guarded():
                self._pending.append(self._backend.allreduce([tensor], options))

    def exchange(
        self, outgoing: Tensor, to: Sequence[int], incoming: Tensor, from_: Sequence[int]
    ) -> None:
        """Start to send `to[r]` elements to each rank r, and to receive `from_[r]` from it."""
        options = dist.distributed_c10d.AllToAllOptions()
        options.timeout = self._timeout
        with self._guarded():
            work = self._backend.alltoall_base(incoming, outgoing, list(from_), list(to), options)
            self._pending.append(work)

    def finish(self) -> None:
        """Wait on the host. An aborted collective may end with garbage, hence the last check."""
        with self._guarded():
            while self._pending:
                self._wait(self._pending[0])
                del self._pending[0]
        self.check()

    def interrupt(self) -> None:
        """Wake this rank, and make its peers' collectives fail rather than wait for it."""
        with self._lock:
            if not self._broken:
                self._broken = True
                self._abort()

    def close(self) -> None:
        """After this, no collective writes to its tensors any more."""
        self.interrupt()
        self._drain()
        self._backend, self._pending = None, []

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            self.interrupt()
            raise Interrupted(str(error)) from error

    @abc.abstractmethod
    def _connect(self, store: dist.Store) -> Any: ...

    @abc.abstractmethod
    def _wait(self, work: dist.Work) -> None: ...

    @abc.abstractmethod
    def _abort(self) -> None: ...

    @abc.abstractmethod
    def _drain(self) -> None: ...

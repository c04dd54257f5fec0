"""`Communicator`: a process group whose collectives can be aborted without killing the process.

The Elastic loop has one for the workers of the current Plan and, with tensor parallelism, a
subgroup for its own replica. `forming.new_group` makes them.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """The group was aborted, or a collective failed.

    It is not an `Exception`, so that a script's own handlers let it through.
    """


class Communicator(abc.ABC):
    """One rank's handle on a process group.

    Collectives are asynchronous: start any number, then wait for them all with `wait`. Every rank
    must start the same collectives in the same order, and wait at the same points. Once the group
    is broken, they raise `Interrupted`. Another thread may call only `interrupt` and
    `awaits_peers`, and neither blocks.
    """

    backend_name: str
    aborts_alone: bool  # a subgroup can be aborted while its parent goes on

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        self.rank, self.size, self.device = rank, size, device
        # Only strings are logged: a handler that keeps its records would keep the backend alive.
        self.name = f"{self.backend_name} group (rank {rank} of {size})"
        self.on_poll: Callable[[], None] = lambda: None  # called often in a wait for peers
        self.broken = False  # aborted, for good
        self._cause = ""
        self._timeout = timeout
        self._created_at = time.monotonic()
        self._lock = threading.Lock()
        self._parent: Communicator | None = None
        self._subgroup: Communicator | None = None

    def check(self) -> None:
        """Raise `Interrupted` if the group is broken."""
        if self.broken:
            raise Interrupted(self._cause)

    def poll(self) -> None:
        """Run the `on_poll` callback, then `check`. Every loop that waits for peers calls this."""
        self.on_poll()
        self.check()

    def connect(self, store: dist.Store) -> None:
        """Form the group. Every rank must call it, with the same store, before any collective.

        It blocks until all ranks have come, and cannot always be woken, so a caller that must stay
        responsive runs it on a thread of its own.
        """
        self._connect(store)
        if not self.broken:
            log.info("formed %s in %.2f s", self.name, time.monotonic() - self._created_at)

    def attach_subgroup(self, subgroup: Communicator) -> None:
        """Make `subgroup` abort and close with this group, and close the previous subgroup."""
        if self._subgroup:
            self._subgroup.close()
        with self._lock:
            self._subgroup, subgroup._parent = subgroup, self
        self.check()

    def all_reduce(self, tensor: Tensor) -> None:
        """Start to sum `tensor` in place. Every rank must call it, in the same order."""
        if self.size > 1:
            self._start("allreduce", dist.AllreduceOptions(), [tensor])

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Start to gather `tensor` from all ranks, and return the outputs by rank.

        Every rank must call it, in the same order and with the same shape.
        """
        if self.size == 1:
            return [tensor]
        gathered = list(tensor.new_empty(self.size, *tensor.shape))
        self._start("allgather", dist.distributed_c10d.AllgatherOptions(), [gathered], [tensor])
        return gathered

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], recv: Tensor, recv_sizes: Sequence[int]
    ) -> None:
        """Start to send `send_sizes[r]` elements to each rank r, and to receive `recv_sizes[r]`.

        Every rank must call it, in the same order, even one that has nothing to send or receive.
        """
        if self.size == 1:
            recv.copy_(send)
            return
        options = dist.distributed_c10d.AllToAllOptions()
        self._start("alltoall_base", options, recv, send, [*recv_sizes], [*send_sizes])

    @abc.abstractmethod
    def wait(self) -> None:
        """Block until all collectives so far have ended. If it returns, their outputs are right."""

    def wait_on_stream(self) -> None:
        """Make the device's later work wait for the started collectives. The host need not wait.

        Their outputs, and all that is computed from them, may be garbage until a `wait` returns:
        this group's, or its parent's.
        """
        self.wait()

    def skip_wait(self) -> None:  # noqa: B027
        """Let the peers' `wait` return, without waiting. This rank must start nothing more."""

    def await_device(self) -> None:  # noqa: B027
        """Block until the device has done the computation that is queued so far."""

    def awaits_peers(self) -> bool:
        """Whether the device is in a collective of this group or its subgroup, and has to wait."""
        return False

    @abc.abstractmethod
    def submit(self, job: Callable[[], None]) -> None:
        """Run `job`, which makes collectives, beside the computation that follows.

        A job waits with `wait_on_stream`. Every rank must submit the same jobs in the same order,
        and must start no collective of this group in any other way until `wait_for_jobs`.
        """

    @abc.abstractmethod
    def wait_for_jobs(self) -> None:
        """Block until this rank's submitted jobs have ended, and raise the first error."""

    def interrupt(self, cause: str = "this worker abandoned it") -> None:
        """Abort the group, and so wake this rank. Its peers may notice, or may wait on.

        Any one rank may call it, from any thread.
        """
        was_broken = self.broken
        self._fail(cause)
        if not was_broken:
            log.info("aborted %s: %s", self.name, cause)

    def close(self) -> None:
        """Abort the group and free it. Afterwards no collective writes to its tensors any more."""
        self._break("it was closed")
        if self._subgroup:
            self._subgroup.close()
        self._release()
        self._parent = self._subgroup = None
        log.info("closed %s", self.name)

    def _start(self, collective: str, options: Any, *arguments: Any) -> None:
        options.timeout = self._timeout
        with self._guarded():
            self._launch(collective, *arguments, options)

    def _fail(self, cause: str) -> None:
        """Break this group, and its parent too unless that can go on."""
        parent = None if self.aborts_alone else self._parent
        (parent or self)._break(cause)

    def _break(self, cause: str) -> None:
        """Abort the backend, and the subgroup's."""
        with self._lock:
            if not self.broken:
                self._cause, self.broken = cause, True
                self._abort()
            if self._subgroup:  # Second, so that what its abort leaves behind is never committed.
                self._subgroup._break(cause)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turn a backend's error into an abort and `Interrupted`."""
        self.check()
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if not self.broken:  # Otherwise the error is only the effect of the abort.
                # Both backends raise a plain RuntimeError for a timeout.
                outcome = "timed out" if re.search("time(d )?out", str(error), re.I) else "failed"
                log.warning("aborted %s: a collective %s: %s", self.name, outcome, str(error))
            self._fail(str(error))
            raise Interrupted(self._cause) from error

    @abc.abstractmethod
    def _connect(self, store: dist.Store) -> None:
        """Wait for all ranks, and make the backend's process group."""

    @abc.abstractmethod
    def _launch(self, collective: str, *arguments: Any) -> None:
        """Call that method of the backend, and keep its `Work` for `wait`."""

    @abc.abstractmethod
    def _abort(self) -> None:
        """Make this rank's pending collectives end soon, without blocking."""

    @abc.abstractmethod
    def _release(self) -> None:
        """After an abort, wait until no collective writes to its tensors, and free the backend."""

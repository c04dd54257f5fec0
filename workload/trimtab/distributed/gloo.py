"""The gloo backend of `Communicator`, for CPUs."""

from __future__ import annotations

import contextlib
import ctypes
import json
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trimtab.distributed import sockets
from trimtab.distributed.communicator import Communicator
from trimtab.protocol import ADDRESS_VARIABLE

log = logging.getLogger(__name__)

_MESH_TIMEOUT = timedelta(seconds=60)  # for connecting the ranks, once all have arrived
_POLL_INTERVAL = timedelta(seconds=0.1)
_DRAIN_SECONDS = 1.0


class GlooCommunicator(Communicator):
    """gloo's `abort` wakes no waiting rank, so this aborts by shutting down the group's sockets.

    The peers' collectives then fail too.
    """

    backend_name = "gloo"
    aborts_alone = True

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        super().__init__(rank, size, device, timeout)
        self._backend: Any = None
        self._listeners: frozenset[sockets.Address] = frozenset()
        self._pending: list[dist.Work] = []
        self._jobs: _JobThread | None = None

    def wait(self) -> None:
        with self._guarded():
            while self._pending:
                self._wait_for(self._pending[0])
                del self._pending[0]
        self.check()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs = self._jobs or _JobThread()
        self._jobs.submit(job)

    def wait_for_jobs(self) -> None:
        if self._jobs:
            self._jobs.wait(self.poll)

    def _connect(self, store: dist.Store) -> None:
        device, address = _create_device()
        store.set(f"listener/{self.rank}", json.dumps(address))
        keys = [f"listener/{rank}" for rank in range(self.size)]
        # Each of the group's connections ends at one of these, and no other connection does.
        self._listeners = frozenset(tuple(json.loads(each)) for each in store.multi_get(keys))
        self.check()
        options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = [device], _MESH_TIMEOUT
        if torch.__version__ < "2.9":  # whose collectives have this timeout, and ignore their own
            options._timeout = max(_MESH_TIMEOUT, self._timeout)
        backend = dist.ProcessGroupGloo(store, self.rank, self.size, options)
        with self._lock:
            self._backend = backend
            if self.broken:  # The abort missed the connections that were made since.
                self._abort()

    def _launch(self, collective: str, *arguments: Any) -> None:
        self._pending.append(getattr(self._backend, collective)(*arguments))

    def _wait_for(self, work: dist.Work) -> None:
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # A real error is raised again below.
                work.wait(_POLL_INTERVAL)
            self.poll()
        work.wait()

    def _abort(self) -> None:
        if self._listeners:
            sockets.shut_down(remote=self._listeners, local=self._listeners)

    def _release(self) -> None:
        if self._jobs:
            self._jobs.stop()
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not all(work.is_completed() for work in self._pending):
            if time.monotonic() > deadline:
                # An operation never noticed its socket closing. Freeing the backend would block,
                # even at the interpreter's exit, so it gets a reference that nothing can drop.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._backend, self._pending)))
                log.warning("timed out closing %s: its backend is left allocated", self.name)
                break
            time.sleep(0.001)
        self._backend, self._jobs, self._pending = None, None, []


class _JobThread:
    """Runs jobs in order, so that communication of several rounds overlaps with the backward pass.

    Unlike an executor's, its thread is a daemon, and does not keep a failed script alive.
    """

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None]()
        self._futures: list[Future[None]] = []
        self._thread = threading.Thread(target=self._run, name="trimtab-collectives", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._futures.append(future := Future[None]())
        self._jobs.put((job, future))

    def wait(self, poll: Callable[[], None]) -> None:
        """Wait for every job, and raise the first error."""
        futures, self._futures = self._futures, []
        for future in futures:
            while not wait([future], _POLL_INTERVAL.total_seconds()).done:
                poll()
            future.result()

    def stop(self) -> None:
        """End the thread. Abort the group first, or a job could block for ever."""
        self._jobs.put(None)
        self._thread.join()

    def _run(self) -> None:
        failure: BaseException | None = None  # After one, later jobs would not match the peers'.
        while item := self._jobs.get():
            job, future = item
            try:
                if failure:
                    raise failure
                job()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(failure := error)


def _create_device() -> tuple[Any, sockets.Address]:
    """Return a gloo device and the address on which it listens, which gloo does not expose."""
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    while True:
        before = sockets.listening()
        if interface:
            device = gloo.create_device(interface=interface)
        elif host := os.environ.get(ADDRESS_VARIABLE):
            device = gloo.create_device(hostname=host)
        else:
            device = gloo.create_default_device()
        opened = sockets.listening() - before
        if len(opened) == 1:  # Otherwise another thread began to listen too: try again.
            return device, opened.pop()
        if not opened:
            raise OSError("gloo opened no TCP listener; is GLOO_DEVICE_TRANSPORT set?")

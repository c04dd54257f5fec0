"""torch's wrappers of NCCL, with their locks: `NCCLComm`, `WorkNCCL` and the watchdog."""

import atexit
import contextlib
import functools
import os
import threading
import time

import torch
import torch.distributed as dist

from tests.standin import nccl
from tests.standin.links import spawn

_FROZEN_SECONDS = 5
_exiting = threading.Event()
_pollers = set()  # daemon threads that are in `_await_job`


def _pause():
    """Sleep between two polls, and for good once Python exits.

    torch polls without the GIL. A thread that took it during the exit would abort the process.
    """
    time.sleep(0.001)
    if _exiting.is_set() and threading.current_thread() in _pollers:
        _pollers.discard(threading.current_thread())
        threading.Event().wait()


@atexit.register
def _park_pollers():
    _exiting.set()
    deadline = time.monotonic() + _FROZEN_SECONDS
    while _pollers and time.monotonic() < deadline:
        time.sleep(0.01)  # also after the last, which has yet to give up the GIL


@functools.cache  # torch reads it once
def _nonblocking_seconds():
    return int(os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 30 * 60))


class Comm:
    def __init__(self, native, blocking):
        self.native, self.blocking = native, blocking
        self.mutex = threading.RLock()
        self.initialized, self.aborted = blocking, False
        self.stream = torch.Stream(torch.device("standin", native.device))
        self.pending = []  # the watchdog's
        self.failure = None  # the first that the watchdog saw
        self._job = None  # non-blocking mode's thread
        self._inside = False  # a thread is in a blocking call
        self._tears_down = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3")
        self._start(native.set_up)
        spawn(self._watch)

    def ready(self, kind, peers):
        """Do what a collective does on the host before its launch."""
        with self.mutex:  # `getNcclComm` holds it until the set-up ends, so an abort must wait
            self._refuse_if_aborted()
            self._await_job()
            self.initialized = True
        if kind not in self.native.connected:
            self._start(functools.partial(self.native.connect, kind, peers))
            self._await_job()

    def launch(self, *arguments):
        with self.mutex:
            self._refuse_if_aborted()
            self.native.launch(self.stream, *arguments)

    def abort(self):
        with self.mutex:
            if self._inside:
                nccl.crash("use after free: aborted a blocking communicator with a thread in it")
            if not self.aborted:
                self.native.abort()
                self.aborted = True

    def destroy(self):
        with self.mutex:
            if not self.aborted:
                self._await_job()
                self.native.destroy()
                self.aborted = True

    def _refuse_if_aborted(self):
        if self.aborted:
            rank = self.native.rank
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {rank}. ")

    def _start(self, call):
        def job():
            try:
                call()
            except dist.DistBackendError as error:
                self.native.error = str(error)

        if not self.blocking:
            self._job = spawn(job)
            return
        self._inside = True
        try:
            call()
        finally:
            self._inside = False

    def _await_job(self):
        """Poll as torch does. After an abort it polls a null handle, so only the time ends it."""
        deadline = time.monotonic() + _nonblocking_seconds() + 1  # torch counts whole seconds
        if (thread := threading.current_thread()).daemon:
            _pollers.add(thread)
        try:
            while self._job:
                with self.mutex:
                    if not (self.aborted or self._job.is_alive()):
                        if self.native.error:
                            raise dist.DistBackendError(str(self.native.error))
                        return
                if time.monotonic() > deadline:
                    raise dist.DistBackendError("NCCL timeout in: NCCLUtils.cpp:186")
                _pause()
        finally:
            _pollers.discard(thread)

    def _watch(self):
        while not self.aborted:
            time.sleep(0.1)
            for work in list(self.pending):
                if not work.end.query():
                    work.check(work.timeout)
                self.failure = self.failure or work.exception
                if work.exception and self._tears_down and not self.aborted:
                    nccl.crash(f"{work.exception}\nWe are taking the entire process down.")
                if work.end.query():
                    self.pending.remove(work)
        self.pending.clear()


class Progress:
    """What the watchdog knows of a collective. It does not keep the tensors alive."""

    def __init__(self, comm, kind, timeout):
        self.comm, self.kind, self.timeout = comm, kind, timeout
        self.end = comm.stream.record_event()
        self.started = time.monotonic()
        self.exception = None
        comm.pending.append(self)

    def check(self, timeout=None):
        with self.comm.mutex:
            if self.comm.aborted or self.exception:
                return
            elapsed = time.monotonic() - self.started
            if self.comm.native.error:
                self.exception = str(self.comm.native.error)
            elif timeout and elapsed > timeout:
                self.exception = (
                    f"[Rank {self.comm.native.rank}] Watchdog caught collective operation timeout: "
                    f"WorkNCCL(OpType={self.kind.upper()}, Timeout(ms)={timeout * 1e3:.0f}) "
                    f"ran for {elapsed * 1e3:.0f} milliseconds before timing out."
                )


class Work:
    def __init__(self, progress, outputs):
        self.outputs, self.stream, self._progress = outputs, progress.comm.stream, progress
        self.is_barrier = False

    def is_completed(self):
        with _holding_the_gil(self._progress.comm.mutex):
            return self._is_completed()

    def synchronize(self):
        torch.standin.current_stream(self.stream.device).wait_event(self._progress.end)

    def wait(self, timeout):
        progress = self._progress
        self.synchronize()
        if timeout or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1":
            while not self._is_completed():
                progress.check(timeout or progress.timeout)
                time.sleep(0.001)
        elif self.is_barrier:
            progress.end.synchronize()
        if progress.exception:
            progress.comm.abort()
            raise dist.DistBackendError(progress.exception)

    def _is_completed(self):
        self._progress.check()
        return bool(self._progress.exception) or self._progress.end.query()


@contextlib.contextmanager
def _holding_the_gil(mutex):
    """The stand-in needs the GIL itself, so it cannot freeze Python as torch would. It dies."""
    if not mutex.acquire(timeout=_FROZEN_SECONDS):
        nccl.crash("is_completed holds the GIL while it waits for an abort: every thread is frozen")
    try:
        yield
    finally:
        mutex.release()

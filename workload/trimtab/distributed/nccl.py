"""The NCCL backend of `Communicator`, for GPUs. On ROCm, torch gives RCCL under the same name.

It is shaped by five rules of NCCL and of torch's `ProcessGroupNCCL`:

- A collective is a kernel that spins until its peers come, and a dead peer raises nothing. So the
  host never blocks on one. It polls an event, and can be interrupted.
- An abort waits for every kernel on the GPU, those of other communicators too. So a group and its
  subgroup always abort together, each on a thread of its own.
- No thread may be inside NCCL during an abort, and connecting to a peer blocks there. So all
  connections are made as the group forms, where a thread that is stuck can be left behind.
- An aborted kernel skips its copies but still signals its peers, whose collectives then end
  normally with stale bytes. So `wait` ends with a round in which each rank confirms the results.
- All ranks must launch on their communicators in one order. So jobs get a stream, not a thread.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trimtab import devices
from trimtab.distributed.communicator import Communicator
from trimtab.errors import Fatal

log = logging.getLogger(__name__)

_OLDEST_TORCH = "2.7"  # It has `get_error`, and NCCL 2.26, which torchft and NVRx also require.
_POLL_SECONDS = 50e-6
_MAX_QUEUED = 16  # Far more would fill CUDA's launch queue, and block the host inside NCCL.
_MAX_QUEUED_JOBS = 128  # Their stream has no layers' kernels between its collectives.
_FLUSH_SECONDS = 0.1  # An abort drops what NCCL's proxy thread has yet to send.

_REQUIRED_VARIABLES = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # torch's answer to a lost peer is to kill the process
    "TORCH_NCCL_BLOCKING_WAIT": "0",
}
_DEFAULT_VARIABLES = {
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error, torch would sleep for a minute to let a debug dump finish.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "300",  # seconds for set-up, which is slow on large clusters
    "NCCL_DEBUG": "WARN",  # or an error comes without its cause
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
    "NCCL_NVLS_ENABLE": "0",  # NVLS does not survive an abort
    "NCCL_RUNTIME_CONNECT": "0",  # connect every algorithm in set-up
}


class _Queued(NamedTuple):
    """Events on either side of collectives that a stream waits for."""

    reached: Any
    ended: Any


def require_support() -> None:
    """Raise unless this torch can abort a communicator and go on."""
    if torch.torch_version.TorchVersion(torch.__version__) < f"{_OLDEST_TORCH}.0a0":
        raise Fatal(
            f"on a GPU, trimtab.join() needs torch {_OLDEST_TORCH} or later to recover from a "
            f"fault, and this is {torch.__version__}: upgrade torch, or use trimtab.manage()"
        )


@functools.cache  # NCCL's threads read the environment, so it must not change later.
def _set_variables() -> None:
    os.environ.update(_REQUIRED_VARIABLES)
    for name, value in _DEFAULT_VARIABLES.items():
        os.environ.setdefault(name, value)


class NcclCommunicator(Communicator):
    """One non-blocking NCCL communicator. A group of one rank makes none."""

    backend_name = "nccl"
    aborts_alone = False

    def __init__(self, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        super().__init__(rank, size, device, timeout)
        _set_variables()
        self._gpu = devices.module(device)
        self._backend: Any = None
        self._formed = False
        self._in_nccl = threading.Lock()
        self._aborting: threading.Thread | None = None
        self._job_stream: Any = None
        self._launched: list[dist.Work] = []  # that no stream waits for yet
        self._reached: Any = None  # an event just before the last of those
        self._queued: deque[_Queued] = deque()
        self._launches = self._confirmed = 0  # counts of collectives, the same on all ranks

    def wait(self) -> None:
        """Wait, and then hear from every rank that it had not aborted when its collectives ended.

        A check value inside those collectives would not do. An abort may spoil any part of one, and
        a kernel that was queued behind it may still run properly.
        """
        self._await_collectives()
        if self._launches > self._confirmed:
            total, expected = self._start_confirmation()
            self._await_collectives()
            with self._guarded():
                if total.item() != expected:
                    raise RuntimeError("a peer has aborted the group")
        self.check()

    def wait_on_stream(self) -> None:
        self._queue_launched(_MAX_QUEUED)

    def skip_wait(self) -> None:
        if self._launches > self._confirmed:
            self._start_confirmation()

    def await_device(self) -> None:
        with self._guarded():
            self._await_event(self._record_event())

    def awaits_peers(self) -> bool:
        if self.broken:
            return False
        oldest = next((each for each in tuple(self._queued) if not each.ended.query()), None)
        subgroup = self._subgroup
        return bool((oldest and oldest.reached.query()) or (subgroup and subgroup.awaits_peers()))

    def submit(self, job: Callable[[], None]) -> None:
        if self._job_stream is None:
            self._job_stream = self._gpu.Stream(self.device)
        self._job_stream.wait_event(self._record_event())
        with self._gpu.stream(self._job_stream):
            job()
            self._queue_launched(_MAX_QUEUED_JOBS)

    def wait_for_jobs(self) -> None:
        if self._job_stream is not None:
            self._gpu.current_stream(self.device).wait_stream(self._job_stream)
            self._await_collectives()

    def close(self) -> None:
        if self._formed and not self.broken:
            time.sleep(_FLUSH_SECONDS)
        super().close()

    def _connect(self, store: dist.Store) -> None:
        # A thread cannot be woken from NCCL's set-up, so that begins only when all ranks are there.
        store.set(f"arrived/{self.rank}", "")
        store.wait([f"arrived/{rank}" for rank in range(self.size)])
        self._gpu.set_device(self.device)  # This may be a new thread.
        self._gpu.empty_cache()  # NCCL cannot use the memory that torch keeps.
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking, options._timeout = 0, self._timeout
        with self._calling_nccl():
            self._backend = dist.ProcessGroupNCCL(store, self.rank, self.size, options)
            self._backend.eager_connect_single_device(self.device)
        self._connect_peers()
        self._formed = True

    def _connect_peers(self) -> None:
        """Make one collective of each kind, since the first connects the peers that it needs.

        Each ends before the next begins, so a thread that is left behind has no kernel running.
        """
        sent, sizes = torch.zeros(self.size, device=self.device), [1] * self.size
        self.all_reduce(sent)
        self._await_collectives()
        self.all_gather(sent)
        self._await_collectives()
        self.all_to_all(sent, sizes, torch.empty_like(sent), sizes)
        self.wait()

    def _launch(self, collective: str, *arguments: Any) -> None:
        self._reached = self._record_event()
        with self._calling_nccl():
            self._launched.append(getattr(self._backend, collective)(*arguments))
        self._launches += 1

    def _start_confirmation(self) -> tuple[Tensor, int]:
        """Start to sum a fresh number of each rank's. Return the output, and its right value."""
        nonce = 1 + zlib.crc32(b"%d" % self._launches)
        total = torch.full((1,), nonce * (self.rank + 1), dtype=torch.int64, device=self.device)
        self.all_reduce(total)
        self._confirmed = self._launches
        return total, nonce * self.size * (self.size + 1) // 2

    def _queue_launched(self, limit: int) -> None:
        """Make the current stream wait for what was launched, and the host beyond `limit` such."""
        if not self._launched:
            return
        with self._guarded():
            with self._calling_nccl():
                while self._launched:
                    self._launched.pop(0).wait()  # This only orders the streams.
            self._queued.append(_Queued(self._reached, self._record_event()))
            while len(self._queued) > limit:
                self._await_event(self._queued[0].ended)
                self._queued.popleft()

    def _await_collectives(self) -> None:
        self.wait_on_stream()
        self.await_device()
        self._queued.clear()

    def _await_event(self, event: Any) -> None:
        """Poll until the GPU has passed `event`. A GPU that hangs in its own work gets no tick.

        `Work.is_completed` would block during an abort while it holds the GIL, and after an error
        `Work.wait` would abort on this thread. So errors are read from the backend.
        """
        while not event.query():
            self.check()
            if self.awaits_peers():
                self.on_poll()
            self._raise_error()
            time.sleep(_POLL_SECONDS)
        self.check()

    def _raise_error(self) -> None:
        """Raise the backend's error or the subgroup's, which holds up this group's waits too."""
        backend = self._backend
        if backend and (error := backend.get_error().name) != "SUCCESS":
            raise RuntimeError(f"NCCL reports {error}, and has logged its cause")
        if isinstance(self._subgroup, NcclCommunicator):
            self._subgroup._raise_error()

    def _record_event(self) -> Any:
        return self._gpu.current_stream(self.device).record_event()

    @contextlib.contextmanager
    def _calling_nccl(self) -> Iterator[None]:
        """Keep an abort from beginning during the block, and refuse the block after one."""
        with self._in_nccl:
            self.check()
            yield

    def _abort(self) -> None:
        self._aborting = threading.Thread(target=self._run_abort, name="trimtab-abort", daemon=True)
        self._aborting.start()

    def _run_abort(self) -> None:
        with self._in_nccl:
            backend, self._backend = self._backend, None
        try:
            if backend:
                backend.abort()
        except RuntimeError as error:
            log.warning("could not abort %s: %s", self.name, str(error))

    def _release(self) -> None:
        """A thread that is stuck in set-up is left to time out. The abort follows then."""
        if self._aborting and (self._formed or not self._in_nccl.locked()):
            self._aborting.join()
            self._gpu.synchronize(self.device)
            self._launched.clear()
            self._queued.clear()

"""torchrun and `dcp.async_save`, as cheap to restart as we could make them.

torchrun runs in this process and forks its workers, which so have nothing left to import. Their
collectives time out to find a hang.
"""

import itertools
import math
import os
import shutil
import signal
import sys
import time
import traceback
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; once, before the forks
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from benchmarks.jobs import free_port
from benchmarks.journal import Journal
from benchmarks.workloads.goodput.task import CHECKPOINTS, CONTEXT, LATE_SECONDS, WORKERS, Worker
from benchmarks.workloads.model import batch, dataset
from benchmarks.workloads.script import attempt_store

_PATIENT = timedelta(minutes=5)


class Checkpoints:
    """Saves as often as the storage can take it. All ranks call each method."""

    def __init__(self, folder: Path, worker: Worker) -> None:
        self._root, self._journal = folder / CHECKPOINTS, Journal(folder)
        self._parts, task = (worker.model, worker.optimizer), worker.task
        write_seconds = task.state_bytes / task.bytes_per_second
        self._interval = max(math.ceil(write_seconds / task.step_seconds), 1)
        self._group = dist.new_group(timeout=_PATIENT)  # the writing thread needs its own
        # It keeps its buffers from save to save. The options are for GPUs and other processes.
        self._stager = DefaultStager(StagingOptions(False, False, False, False))
        self._write: Future | None = None
        self._live: dict = {}  # gathered once, since steps change its tensors in place

    def load(self) -> int:
        """Return the steps that the model has then taken."""
        if steps := max(self._complete(), default=0):
            state = self._state()
            dcp.load(state, checkpoint_id=self._root / str(steps), process_group=self._group)
            weights, moments = state.values()
            set_state_dict(*self._parts, model_state_dict=weights, optim_state_dict=moments)
        dist.barrier(self._group)  # so that a slow read is not taken for a hang
        return steps

    def offer(self, steps: int) -> None:
        """Save if that is due, but never wait for the last write."""
        if steps % self._interval:
            return
        busy = torch.tensor(int(self._write is not None and not self._write.done()))
        dist.all_reduce(busy)
        if busy:
            return
        if self._write:
            self._write.result()
        began = time.monotonic()
        self._live = self._live or self._state()
        self._write = dcp.async_save(
            self._live,
            checkpoint_id=self._root / str(steps),
            process_group=self._group,
            async_stager=self._stager,
        )
        if dist.get_rank() == 0:
            self._write.add_done_callback(lambda _: self._prune())
        self._journal.add(event="save", seconds=time.monotonic() - began)

    def _state(self) -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(*self._parts), strict=True))

    def _complete(self) -> list[int]:
        return sorted(int(each.parent.name) for each in self._root.glob("*/.metadata"))

    def _prune(self) -> None:
        for steps in self._complete()[:-1]:
            shutil.rmtree(self._root / str(steps))


def train(folder: Path) -> None:
    rank, store = int(os.environ["RANK"]), attempt_store()
    # Ranks may start further apart than the collectives' timeout allows, so they meet here first.
    store.set(f"ready{rank}", "")
    store.wait([f"ready{each}" for each in range(WORKERS)])
    timeout = timedelta(seconds=LATE_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORKERS, timeout=timeout)
    worker, data = Worker(folder, rank), dataset(CONTEXT)
    checkpoints = Checkpoints(folder, worker)
    for step in itertools.count(checkpoints.load()):
        worker.begin()
        worker.model(batch(data, step, rank, WORKERS)).backward()
        worker.optimizer.step()
        worker.optimizer.zero_grad()
        worker.commit(step + 1)
        checkpoints.offer(step + 1)


def train_or_exit(folder: Path) -> None:
    """A plain exit would wait for the writing thread, which waits for the lost rank."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        train(folder)
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=WORKERS,
        run_id="bench",
        rdzv_backend="c10d",
        rdzv_endpoint=f"127.0.0.1:{free_port()}",
        local_addr="127.0.0.1",
        max_restarts=1000,
        monitor_interval=0.02,
        start_method="fork",
    )
    elastic_launch(config, train_or_exit)(Path(sys.argv[1]))

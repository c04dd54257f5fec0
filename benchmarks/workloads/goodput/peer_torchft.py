"""torchft on HSDP: two replica groups of two shards, with live healing and no checkpoints.

torchft leaves it to a launcher to replace a group. This one forks a new group as soon as any of
its ranks ends, with nothing left to import. So the quorum waits for it and heals it before the
step: that costs less than a step at half the batch, and keeps the weights right.
"""

import logging
import multiprocessing
import multiprocessing.connection
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; once, before the forks
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from benchmarks.jobs import free_port
from benchmarks.workloads.goodput.task import CONTEXT, LATE_SECONDS, WORKERS, Worker
from benchmarks.workloads.model import batch, dataset
from benchmarks.workloads.peer_torchft import lighthouse

REPLICAS = 2
SHARDS = WORKERS // REPLICAS
_LATE = timedelta(seconds=LATE_SECONDS)
_JOIN_MS = 10  # a quorum has both groups, so there is nobody else to wait for
_FORK = multiprocessing.get_context("fork")


def manager_for(
    worker: Worker, replica: int, group: dist.ProcessGroup, store_port: int, lighthouse_port: int
) -> torchft.Manager:
    model, optimizer = worker.model, worker.optimizer

    def state() -> dict:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load(healed: dict) -> None:
        model.load_state_dict(healed["model"])
        optimizer.load_state_dict(healed["optimizer"])

    # This transport streams tensors in place, and so is the quicker of torchft's two.
    transport = PGTransport(
        group, timedelta(minutes=1), torch.device("cpu"), lambda: {"user": {"default": state()}}
    )
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=state,
        min_replica_size=REPLICAS,
        use_async_quorum=False,
        rank=dist.get_rank(),
        world_size=SHARDS,
        store_addr="127.0.0.1",
        store_port=store_port,
        hostname="127.0.0.1",
        lighthouse_addr=f"http://127.0.0.1:{lighthouse_port}",
        replica_id=f"replica{replica}",
        checkpoint_transport=transport,
        init_sync=False,
    )
    for module in (*model.blocks, model):
        module.set_all_reduce_hook(lambda gradients: manager.allreduce(gradients).wait())
    return manager


def train(folder: Path, rank: int, store_port: int, lighthouse_port: int) -> None:
    replica, shard = divmod(rank, SHARDS)
    store = dist.TCPStore("127.0.0.1", store_port, SHARDS, is_master=shard == 0)
    dist.init_process_group("gloo", store=store, rank=shard, world_size=SHARDS, timeout=_LATE)
    worker, data, group = Worker(folder, rank), dataset(CONTEXT), torchft.ProcessGroupGloo(_LATE)
    manager = manager_for(worker, replica, group, store_port, lighthouse_port)
    while True:
        manager.start_quorum()
        worker.begin()
        worker.model(batch(data, manager.current_step(), rank, WORKERS)).backward()
        if manager.should_commit():
            worker.optimizer.step()
            worker.commit(manager.current_step())
        worker.optimizer.zero_grad()


def train_or_exit(*arguments) -> None:
    """A plain exit would wait for the manager's threads."""
    try:
        train(*arguments)
    except Exception:
        traceback.print_exc()
        os._exit(1)


def main(folder: Path) -> None:
    logging.disable(logging.WARNING)
    port = free_port()
    _FORK.Process(target=lighthouse, args=(port, REPLICAS, _JOIN_MS, 1000 * LATE_SECONDS)).start()

    def start(replica: int) -> list[multiprocessing.Process]:
        ranks, store_port = range(replica * SHARDS, (replica + 1) * SHARDS), free_port()
        group = [
            _FORK.Process(target=train_or_exit, args=(folder, rank, store_port, port))
            for rank in ranks
        ]
        for process in group:
            process.start()
        return group

    groups = [start(replica) for replica in range(REPLICAS)]
    while True:
        multiprocessing.connection.wait([each.sentinel for group in groups for each in group])
        for replica, group in enumerate(groups):
            if not all(each.is_alive() for each in group):
                for process in group:
                    process.kill()
                groups[replica] = start(replica)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

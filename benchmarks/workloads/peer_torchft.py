"""torchft with every timeout at one second: a lighthouse, and one replica group for each rank."""

import contextlib
import logging
import multiprocessing
import signal
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch._dynamo  # optimizers import it; once, before the forks
import torch.distributed as dist
import torchft
from torchft._torchft import LighthouseServer

from benchmarks.jobs import free_port
from benchmarks.journal import Journal
from benchmarks.workloads.faults import allow_hang
from benchmarks.workloads.model import batch, dataset, model_and_optimizer

TIMEOUT_MS, QUORUM_TICK_MS, FEWEST = 1000, 10, 2


def lighthouse(port: int, fewest: int, join_ms: int, heartbeat_ms: int) -> None:
    _server = LighthouseServer(f"127.0.0.1:{port}", fewest, join_ms, QUORUM_TICK_MS, heartbeat_ms)
    signal.pause()


@contextlib.contextmanager
def managed(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    rank: int,
    port: int,
    group: torchft.ProcessGroupGloo,
) -> Iterator[torchft.Manager]:
    """A replica's manager, and the store that must live as long."""
    logging.disable(logging.CRITICAL)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    yield torchft.Manager(
        pg=group,
        min_replica_size=FEWEST,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=f"replica{rank}",
        init_sync=False,
    )


def replica(rank: int, world: int, port: int, folder: Path, everyone) -> None:
    allow_hang()
    journal, data, (model, inner) = Journal(folder), dataset(), model_and_optimizer()
    group = torchft.ProcessGroupGloo(timeout=timedelta(milliseconds=TIMEOUT_MS))
    with managed(model, inner, rank, port, group) as manager:
        optimizer = torchft.Optimizer(manager, inner)
        parallel = torchft.DistributedDataParallel(manager, model)
        everyone.wait()
        while True:
            step = manager.current_step()
            optimizer.zero_grad()
            parallel(batch(data, step, rank, world)).backward()
            optimizer.step()
            if manager.current_step() > step and not manager.errored():
                journal.add(step=step, world=manager.num_participants())


def main(folder: Path, world: int) -> None:
    context, port = multiprocessing.get_context("fork"), free_port()
    context.Process(target=lighthouse, args=(port, FEWEST, TIMEOUT_MS, TIMEOUT_MS)).start()
    everyone = context.Barrier(world)
    for rank in range(world):
        context.Process(target=replica, args=(rank, world, port, folder, everyone)).start()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

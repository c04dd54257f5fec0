"""Plain DDP and the Elastic loop in the same processes, taking turns, so that both see one load."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.parallel import DistributedDataParallel

import trimtab
from benchmarks.journal import Journal
from benchmarks.workloads.elastic import train
from benchmarks.workloads.model import GLOBAL_BATCH, batch, dataset, model_and_optimizer

BLOCKS, STEPS_IN_A_BLOCK, SAVES = 160, 5, 7


def timed(function: Callable[[], object], times: int = 1) -> float:
    dist.barrier()
    began = time.monotonic()
    for _ in range(times):
        function()
    return (time.monotonic() - began) / times


def take_turns(
    journal: Journal, plain: Callable[[], None], ours: Callable[[], None], blocks: int
) -> None:
    turns = {"plain": plain, "trimtab": ours}
    for block in range(-1, blocks):  # the first warms up
        order = sorted(turns, reverse=block % 2 == 1)
        times = {name: timed(turns[name], STEPS_IN_A_BLOCK) for name in order}
        if dist.get_rank() == 0 and block >= 0:
            journal.add(kind="step", **times)


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    journal, data, rank, world = Journal(folder), dataset(), dist.get_rank(), dist.get_world_size()
    plain_model, plain_optimizer = model_and_optimizer()
    parallel = DistributedDataParallel(plain_model)
    model, optimizer = model_and_optimizer()
    run = trimtab.join(
        model, optimizer, data, global_batch_size=GLOBAL_BATCH, independent_samples=True
    )
    steps = run.steps(10**9)

    def plain_step() -> None:
        plain_optimizer.zero_grad()
        parallel(batch(data, 0, rank, world)).backward()
        plain_optimizer.step()

    def plain_save() -> None:
        weights, moments = get_state_dict(parallel, plain_optimizer)
        state = {"model": weights, "optimizer": moments}
        pending.append(dcp.async_save(state, checkpoint_id=folder / f"plain-{len(pending)}"))

    take_turns(journal, plain_step, lambda: train(next(steps), model), BLOCKS)
    pending, offered = [], []
    for number in range(SAVES):
        plain = timed(plain_save)
        pending[-1].result()
        run.checkpoint()
        train(next(steps), model)
        ours = timed(lambda: offered.append(next(steps)))  # the save begins between two steps
        train(offered.pop(), model)
        time.sleep(1)  # for the write
        journal.add(kind="save", number=number, plain=plain, trimtab=ours)
    steps.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

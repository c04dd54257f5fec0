"""The Managed loop, as its manual has it."""

import sys
from pathlib import Path

import torch.distributed as dist

import trimtab
from benchmarks.workloads.goodput.task import CONTEXT, Worker
from benchmarks.workloads.model import GLOBAL_BATCH, dataset


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    worker = Worker(folder, dist.get_rank())
    model, optimizer = worker.model, worker.optimizer
    run = trimtab.manage(
        model, optimizer, dataset(CONTEXT), global_batch_size=GLOBAL_BATCH, shuffle=False
    )
    for step in run.steps(10**9):
        worker.begin()
        for text in step.micro_batches():
            step.scale(model(text)).backward()
        optimizer.step()
        optimizer.zero_grad()
        worker.commit(step.number + 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

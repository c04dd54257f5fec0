"""A few steps of a larger model, in either loop, and then the worker's peak memory."""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trimtab
from benchmarks.jobs import megabytes
from benchmarks.journal import Journal
from benchmarks.workloads.elastic import train
from benchmarks.workloads.model import GLOBAL_BATCH, batch, dataset, model_and_optimizer

STEPS = 8
WIDTH = 1024  # 51 million parameters, so that the model outweighs torch itself


def main(folder: Path, loop: str) -> None:
    data, (model, optimizer) = dataset(), model_and_optimizer(WIDTH)
    if loop == "trimtab":
        for step in trimtab.join(model, optimizer, data, global_batch_size=GLOBAL_BATCH).steps(
            STEPS
        ):
            train(step, model)
    else:
        dist.init_process_group("gloo")
        parallel = DistributedDataParallel(model)
        for number in range(STEPS):
            optimizer.zero_grad()
            parallel(batch(data, number, dist.get_rank(), dist.get_world_size())).backward()
            optimizer.step()
        dist.destroy_process_group()
    Journal(folder).add(megabytes=megabytes(os.getpid()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

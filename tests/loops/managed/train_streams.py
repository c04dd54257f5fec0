"""A job on a Hugging Face stream of the corpus in the current folder. Rank 1 is killed once."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trimtab
from tests.data.streams import hf_shuffled
from tests.loops import streams
from tests.loops.elastic.scenario import note

BATCH, MICRO_BATCH, KILLED_IN = 200, 40, 9


def main():
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model := streams.build())
    optimizer = streams.optimizer_of(model)
    run = trimtab.manage(
        wrapped,
        optimizer,
        hf_shuffled(Path.cwd(), dist.get_rank(), dist.get_world_size()),
        global_batch_size=BATCH,
        micro_batch_size=MICRO_BATCH,
        collate_fn=streams.collate,
        num_workers=1,
    )
    for step in run.steps(1000):
        for batch in step.micro_batches():
            step.scale(streams.loss_of(wrapped, batch)).backward()
        if step.number == KILLED_IN and dist.get_rank() == 1 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        optimizer.zero_grad()
        if run.is_leader:
            note("commit", step=step.number)
    if run.is_leader:
        torch.save(model.state_dict(), "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""The same training at the Managed level. In the first attempt, a worker dies after a save.

With `--gpu`, it trains on GPUs.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trimtab
from tests.loops.elastic import recipe
from tests.loops.elastic.scenario import note
from trimtab import devices

STEPS, SAVED = 8, 3


def main():
    device, backend = (recipe.pick_gpu(), "nccl") if "--gpu" in sys.argv else (devices.CPU, "gloo")
    devices.module(device).set_device(device)
    dist.init_process_group(f"{device.type}:{backend}")
    model, optimizer, scheduler = recipe.build(device)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    run = trimtab.manage(
        wrapped,
        optimizer,
        recipe.dataset(),
        global_batch_size=recipe.BATCH,
        shuffle=False,
        state={"lr": scheduler},
    )
    for step in run.steps(STEPS):
        if step.number == SAVED + 2 and run.is_leader and not Path("killed").exists():
            while not Path("release").exists():
                time.sleep(0.01)
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        for batch in step.micro_batches(weigh=recipe.count_labels):
            step.scale(wrapped(batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), recipe.MAX_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.is_leader:
            note("commit", step=step.number)
        if step.number + 1 == SAVED:
            run.checkpoint()
    if run.is_leader:
        torch.save({name: each.cpu() for name, each in model.state_dict().items()}, "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

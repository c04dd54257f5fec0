"""Either loop on a paced model, with a clock of the script's own round all that it does."""

import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trimtab
from benchmarks.journal import Journal
from trimtab.checkpoint import staging

STEPS, BATCH, SAVE_EVERY = 200, 6, 50
FETCH_SECONDS, SAVE_SECONDS, SAMPLE_SECONDS = 0.02, 1.0, 0.08
seconds = Counter[str]()


def spend(name: str, duration: float) -> None:
    began = time.monotonic()
    time.sleep(duration)
    seconds[name] += time.monotonic() - began


class Storage:
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> torch.Tensor:
        spend("data_wait", FETCH_SECONDS)
        return torch.full((4,), index / 1000)


class SlowBuffer(staging.HostBuffer):
    """Makes a save slow, when the script has asked for one."""

    wanted = False

    def stage(self, boxes):
        if SlowBuffer.wanted:
            SlowBuffer.wanted = False
            spend("checkpoint", SAVE_SECONDS)
        return super().stage(boxes)


def loss_of(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    """Some samples take twice as long, so that peers wait for each other."""
    spend("productive", SAMPLE_SECONDS * (len(batch) + (batch[:, 0] > 0.5).sum().item()))
    return model(batch).square().mean()


def main(folder: Path, level: str) -> None:
    staging.HostBuffer = SlowBuffer
    journal, model = Journal(folder), nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if level == "Managed":
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    begin = trimtab.manage if level == "Managed" else trimtab.join
    run = begin(
        model,
        optimizer,
        Storage(),
        global_batch_size=BATCH,
        independent_samples=True,
    )
    for step in run.steps(STEPS):
        began = time.monotonic()
        if level == "Managed":
            for batch in step.micro_batches():
                step.scale(loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            with step:
                for batch in step.micro_batches():
                    step.backward(loss_of(model, batch))
                step.commit()
        committed = level == "Managed" or step.committed
        journal.add(step=step.number, began=began, committed=committed, seconds=seconds)
        seconds.clear()
        if committed and step.number % SAVE_EVERY == SAVE_EVERY // 2:
            SlowBuffer.wanted = True
            run.checkpoint()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

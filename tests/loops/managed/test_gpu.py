"""The Managed loop on stand-in GPUs. The oracle is one plain process on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tests.loops.managed import test_run as plain
from tests.standin.ranks import device, launch, rank
from trimtab.loops.managed.run import manage

RECIPE = plain.Recipe(micro=2, masked=True)


def ddp(model):
    return nn.parallel.DistributedDataParallel(model.to(device()), [rank()])


def fsdp(model, **options):
    mesh = dist.init_device_mesh("standin", (2,))
    return fully_shard(model.to(device()), mesh=mesh, **options)


def offloaded_with_dropout(model):
    return fsdp(model.insert(2, nn.Dropout()), offload_policy=CPUOffloadPolicy())


def train(wrap, folder, first, total):
    """Return the weights, after a start as a new process would make it."""
    model = wrap(plain.build()[0])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    run = manage(
        model,
        optimizer,
        plain.dataset(masked=True),
        global_batch_size=RECIPE.batch,
        micro_batch_size=RECIPE.micro,
        state={"lr": scheduler},
        shuffle=False,
        num_workers=1 if first else 0,
        checkpoint_path=folder,
    )
    numbers = []
    for step in run.steps(total):
        for batch in step.micro_batches(weigh=lambda batch: batch[2].sum()):
            step.scale(plain.mean_loss(model, [each.to(device()) for each in batch])).backward()
        plain.update(model, optimizer, scheduler)
        numbers.append(step.number)
    assert numbers == list(range(first, total))
    weights = model.parameters()
    return [(each.full_tensor() if isinstance(each, DTensor) else each).cpu() for each in weights]


def resumed(wrap, folder):
    train(wrap, folder, 0, 3)
    return train(wrap, folder, 3, plain.STEPS)


def scenarios(folder):
    expected = list(plain.oracle(RECIPE).values())

    dist.init_process_group("standin:nccl")  # and no GPU is made the current one
    torch.testing.assert_close(resumed(ddp, folder / "ddp"), expected, rtol=0, atol=1e-9)
    assert torch.standin.opened() == [rank()]

    torch.standin.set_device(device())
    torch.testing.assert_close(resumed(fsdp, folder / "fsdp"), expected, rtol=0, atol=1e-9)


def offloading(folder):
    unbroken = train(offloaded_with_dropout, None, 0, plain.STEPS)
    torch.testing.assert_close(resumed(offloaded_with_dropout, folder), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_ddp_and_fsdp_resume_with_nccl_alone(tmp_path):
    assert launch(2, scenarios, tmp_path, process_group=False) == [0, 0]


@pytest.mark.slow
def test_an_offloaded_model_resumes_with_the_same_dropout(tmp_path):
    assert launch(2, offloading, tmp_path) == [0, 0]

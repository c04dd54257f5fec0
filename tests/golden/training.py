"""A tiny training, through the public API, whose end depends on all that a checkpoint holds."""

import json
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import trimtab
from tests import ranks

SAMPLES, BATCH, SAVED, STEPS = 11, 4, 3, 6  # a batch straddles epochs, before and after the save
LOOPS = ("join", "tensor-parallel", "ddp", "fsdp2")


class Noisy:
    """Each sample begins with its index, and has noise from its own seed."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.tensor([torch.rand((), dtype=torch.float64), random.random()]).double()
        return torch.cat([torch.tensor([index], dtype=torch.float64), noise])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 5), nn.Linear(5, 3)

    def forward(self, values):
        return self.down(self.up(values).tanh())


class Model(nn.Module):
    """With tied weights and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(3, 3), Block(), nn.Linear(3, 3)
        self.last.weight = self.first.weight
        self.register_buffer("offset", torch.rand(3))

    def forward(self, samples):
        guess = self.last(self.block(self.first(samples / SAMPLES + self.offset)))
        return (guess - samples.sin()).square().mean()


class Tally:
    """The script's own state."""

    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


def train(loop, world, folder, steps, seed):
    """Train until `steps`, in real ranks. `seed` gives the weights that a checkpoint replaces."""
    out = folder.with_name(f"{folder.name}-outcome")
    out.mkdir(parents=True)
    managed = loop in ("ddp", "fsdp2")
    codes = ranks.launch(world, _rank, loop, folder, steps, seed, out, process_group=managed)
    assert codes == [0] * world
    outcomes = [json.loads((out / str(rank)).read_text()) for rank in range(world)]
    samples = {
        step: sorted({index for each in outcomes for index in each["samples"][step]})
        for step in outcomes[0]["samples"]
    }
    return outcomes[0] | {"samples": samples}


def _rank(loop, folder, steps, seed, out):
    torch.manual_seed(seed)
    model, tally, samples = Model().double(), Tally(), {}
    if loop == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif loop == "fsdp2":
        fully_shard(model.block)
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    options = {"global_batch_size": BATCH, "seed": 5, "checkpoint_path": folder}
    options["state"] = {"lr": scheduler, "tally": tally}

    def loss(step, batch):
        samples.setdefault(step.number, []).extend(batch[:, 0].int().tolist())
        return model(batch)

    if dist.is_initialized():
        for step in trimtab.manage(model, optimizer, Noisy(), **options).steps(steps):
            for batch in step.micro_batches():
                step.scale(loss(step, batch)).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            tally.steps.append(step.number)
        state = getattr(model, "module", model).state_dict()
        weights = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    else:
        if loop == "tensor-parallel":
            options |= {"splits": [trimtab.Split("block", ["up"], "down")]}
            options |= {"tensor_parallel_size": 2}
        run = trimtab.join(model, optimizer, Noisy(), **options)
        for step in run.steps(steps):
            with step:
                for batch in step.micro_batches():
                    step.backward(loss(step, batch))
                step.commit()
                tally.steps.append(step.number)
        weights = run.state_dict()
    outcome = {"samples": samples, "tally": tally.steps, "weights": flat(weights)}
    (out / str(ranks.rank())).write_text(json.dumps(outcome))


def flat(weights):
    return [number for name in sorted(weights) for number in weights[name].flatten().tolist()]


def draws():
    """Each step's samples, with what the dataset and the collator drew from each generator."""
    settings = [(5, False, 0), (5, True, 0), (37, True, 7), (10**9 + 7, True, 2**40)]
    return {repr(each): _draws(*each) for each in settings}


def _draws(length, shuffle, seed):
    def draw():
        return [int(torch.randint(10**6, ())), random.randrange(10**6), numpy.random.randint(10**6)]

    class Dataset:
        def __len__(self):
            return length

        def __getitem__(self, index):
            return [index, *draw()]

    model, seen = nn.Linear(1, 1), []
    run = trimtab.join(
        model,
        torch.optim.SGD(model.parameters()),
        Dataset(),
        global_batch_size=3,
        micro_batch_size=2,
        collate_fn=lambda samples: f"{samples} {draw()}",
        shuffle=shuffle,
        seed=seed,
    )
    for step in run.steps(4):
        with step:
            for batch in step.micro_batches():
                seen.append(batch)
                step.backward(model.weight.sum())
            step.commit()
    return seen

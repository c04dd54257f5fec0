"""One small training in each of the loops, with the operator's part played by the test."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import trimtab
from tests.oldest import fully_shard
from tests.ranks import rank
from trimtab.data.loader import Loader
from trimtab.protocol import Knobs, Plan

BATCH = 13
MANAGED = {
    "ddp": {},
    "static": {"static_graph": True},
    "views": {"gradient_as_bucket_view": True},
    "fsdp": None,
}


class Augmented:
    def __len__(self):
        return 31

    def __getitem__(self, index):
        return (torch.arange(4.0) * index).sin().double() + torch.randn(4) * random.random()


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(4, 6), nn.Linear(6, 4), nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.drop(self.down(self.drop(self.up(hidden).tanh())))


def build(dropout=0.0, block=Block):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *(block(dropout) for _ in range(3))).double()


def loss_of(model, batch):
    return (model(batch) - batch.flip(1)).square().mean()


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)  # so that scale matters


def oracle(steps, model=None):
    model, loader = model or build(), Loader(Augmented(), BATCH)
    optimizer = optimizer_of(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, next(loader.read(step * BATCH, [range(BATCH)]))).backward()
        optimizer.step()
    return dict(model.state_dict())


class Loop:
    """`how` is "elastic", "sharded", or one of MANAGED."""

    def __init__(self, how, model=None, data=None, optimizer_of=optimizer_of, **options):
        self.how, self.model = how, model or build()
        if how == "fsdp":
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*self.model[1:], self.model):
                fully_shard(module, mesh=mesh)
        elif how in MANAGED:
            self.model = DistributedDataParallel(self.model, **MANAGED[how])
        elif how == "sharded":
            splits = [trimtab.Split(name, ["up"], "down") for name in "123"]
            options |= {"tensor_parallel_size": 2, "splits": splits}
        self.optimizer = optimizer_of(self.model)
        start = trimtab.manage if how in MANAGED else trimtab.join
        options = {"global_batch_size": BATCH} | options
        self.run = start(self.model, self.optimizer, data or Augmented(), **options)
        self.session = self.run._session

    def ask(self, settings):
        """Only rank 0 hears of it. They are in effect from the step after the one in hand."""
        if rank() == 0:
            self.session.plan = Plan(0, knobs=Knobs(settings=settings))

    def steps(self, total, loss_of=loss_of, weigh=None, before=lambda number: None):
        """Yields, after each step, its number and the sizes of its micro-batches."""
        for step in self.run.steps(total):
            before(step.number)
            sizes = []
            if self.how in MANAGED:
                for batch in step.micro_batches(weigh=weigh):
                    sizes.append(len(batch))
                    step.scale(loss_of(self.model, batch)).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            else:
                with step:
                    for batch in step.micro_batches():
                        sizes.append(len(batch))
                        step.backward(loss_of(self.model, batch), weight=weigh and weigh(batch))
                    step.commit()
                if not step.committed:
                    continue
            yield step.number, sizes

    def train(self, total, **options):
        return [sizes for _, sizes in self.steps(total, **options)]

    def weights(self):
        if self.how in MANAGED:
            whole = StateDictOptions(full_state_dict=True)
            return dict(get_model_state_dict(self.model, options=whole))
        return self.run.state_dict()

    def assert_weights(self, expected):
        torch.testing.assert_close(self.weights(), expected, rtol=0, atol=1e-9)

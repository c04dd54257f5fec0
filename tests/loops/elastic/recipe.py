"""A small training with all that makes gradients awkward to share, and its oracle."""

import functools
import os
import typing
import uuid

import torch
from torch import nn
from torch.utils.data import default_collate

import trimtab
from trimtab import devices

BATCH, SAMPLES, MAX_NORM = 11, 37, 0.6
IGNORED = -100
_VOCABULARY, _WIDTH = 9, 6


SPLITS = [
    trimtab.Split("attention", ["q", "k", "v"], "out", unit=2),
    trimtab.Split("mlps.*", ["gate_and_up"], "down", fused="stacked"),
    trimtab.VocabularySplit("embedding", head="head"),
]


class Attention(nn.Module):
    """Six heads share two KV heads."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(_WIDTH, 2 * heads) for heads in (6, 2, 2))
        self.out, self.num_key_value_groups = nn.Linear(12, _WIDTH), 3

    def forward(self, hidden):
        layers = self.q, self.k, self.v
        q, k, v = (each(hidden).unflatten(-1, (-1, 2)).transpose(1, 2) for each in layers)
        k, v = (each.repeat_interleave(self.num_key_value_groups, 1) for each in (k, v))
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_and_up, self.down = nn.Linear(_WIDTH, 2 * 7), nn.Linear(7, _WIDTH)

    def forward(self, hidden):
        gate, up = self.gate_and_up(hidden).chunk(2, -1)
        return self.down(gate.sigmoid() * up)


class Model(nn.Module):
    uniform = False  # every pass uses the same parameters, as FSDP2 needs

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.never = nn.Linear(_WIDTH, _WIDTH)
        self.rare = nn.Linear(_WIDTH, _WIDTH)
        self.frozen = nn.Linear(_WIDTH, _WIDTH).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.attention, self.mlps = Attention(), nn.ModuleList(Mlp() for _ in range(3))
        self.mlps[0].gate_and_up.requires_grad_(False)
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, batch):
        hidden = self.embedding(batch["tokens"])
        rare = batch["index"] % 29 == 0  # on few ranks, and in some steps on none
        if self.uniform or rare.any():
            hidden = hidden + self.mlps[2](self.rare(hidden)) * rare[:, None, None]
        for layer in (self.frozen, self.attention, *self.layers, *self.mlps[:2]):
            hidden = hidden + layer(hidden).tanh()
        return nn.functional.cross_entropy(self.head(hidden).mT, batch["labels"])


def dataset():
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(_VOCABULARY, (SAMPLES, 5), generator=random)
    labels = (tokens * 2 + 1) % _VOCABULARY
    labels[:, 1:][torch.rand(SAMPLES, 4, generator=random) < 0.4] = IGNORED
    labels[2:8] = IGNORED  # whole micro-batches, and in step 0 a whole rank of three or four
    return [{"index": i, "tokens": tokens[i], "labels": labels[i]} for i in range(SAMPLES)]


def count_labels(batch):
    return (batch["labels"] != IGNORED).sum()


def pick_gpu():
    """This worker's, which it may have to share."""
    gpus = devices.gpus()
    assert gpus, "torch finds no GPU"
    if len(gpus) < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = uuid.uuid4().hex
    return devices.local_device()


def build(device=devices.CPU, dtype=torch.float64, shard=lambda model: None):
    torch.manual_seed(0)
    shard(model := Model().to(device, dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.01)  # so that scale matters
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def indices(step):
    return [(step * BATCH + i) % SAMPLES for i in range(BATCH)]


def evaluate(model):
    device, batch = model.frozen.weight.device, default_collate(dataset()[:2])
    return model({name: tensor.to(device) for name, tensor in batch.items()}).item()


class Truth(typing.NamedTuple):
    weights: dict
    losses: list
    norms: list
    evaluations: list


@functools.cache
def oracle(steps):
    """The same training in one plain process."""
    (model, optimizer, scheduler), data = build(), dataset()
    losses, norms, evaluations = [], [], [evaluate(model)]
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(default_collate([data[i] for i in indices(step)]))
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        scheduler.step()
        evaluations.append(evaluate(model))
    return Truth(dict(model.state_dict()), losses, norms, evaluations)


def assert_weights(weights, steps):
    torch.testing.assert_close(dict(weights), oracle(steps).weights, rtol=0, atol=1e-9)

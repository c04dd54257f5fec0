"""A small training with all that makes gradients awkward to share, and its oracle."""

import functools
import typing

import torch
from torch import nn
from torch.utils.data import default_collate

BATCH, SAMPLES, MAX_NORM = 11, 37, 0.6
IGNORED = -100
_VOCABULARY, _WIDTH = 9, 6


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.never = nn.Linear(_WIDTH, _WIDTH)
        self.rare = nn.Linear(_WIDTH, _WIDTH)
        self.frozen = nn.Linear(_WIDTH, _WIDTH).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, batch):
        hidden = self.embedding(batch["tokens"])
        if (rare := batch["index"] % 29 == 0).any():  # on few ranks, and in some steps on none
            hidden = hidden + self.rare(hidden) * rare[:, None, None]
        for layer in (self.frozen, *self.layers):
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


def build():
    torch.manual_seed(0)
    model = Model().double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.01)  # so that scale matters
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def indices(step):
    return [(step * BATCH + i) % SAMPLES for i in range(BATCH)]


class Truth(typing.NamedTuple):
    weights: dict
    losses: list
    norms: list


@functools.cache
def oracle(steps):
    """The same training in one plain process."""
    (model, optimizer, scheduler), data = build(), dataset()
    losses, norms = [], []
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(default_collate([data[i] for i in indices(step)]))
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        scheduler.step()
    return Truth(dict(model.state_dict()), losses, norms)


def assert_weights(weights, steps):
    torch.testing.assert_close(dict(weights), oracle(steps).weights, rtol=0, atol=1e-9)

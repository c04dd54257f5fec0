"""A model to train on `tests.data.streams`, and what one plain process makes of it."""

import functools
import itertools

import torch
from torch import nn

from tests.data import streams
from trimtab.data import generators, sampler


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(streams.LENGTH, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=0.1)


def collate(samples):
    rows = [[token + each.get("noise", 0) for token in each["tokens"]] for each in samples]
    return torch.tensor(rows, dtype=torch.float64)


def loss_of(model, batch):
    """The second term couples the samples of a micro-batch."""
    outputs = model(batch.sin())
    return (outputs - batch[:, :2].cos()).square().mean() + outputs.mean(0).square().sum()


def source(name, folder):
    return functools.partial(getattr(streams, name), folder)


def plain(stream, count, batch_size, micro_batch_size, steps=None, weigh=len):
    """Return the weights and the number of steps, which ends with the shortest stream."""
    iterators, shares = [], sampler.even_shares(batch_size, count)
    for index in range(count):
        with generators.preserved():
            generators.seed(sampler.SampleOrder(0).stream_seed())
            iterators.append(iter(list(stream(index, count))))
    optimizer = optimizer_of(model := build())
    for step in itertools.count():
        parts = [list(itertools.islice(*each)) for each in zip(iterators, shares, strict=True)]
        if step == steps or list(map(len, parts)) != shares:
            break
        batches = [
            collate(part[span.start : span.stop])
            for part in parts
            for span in sampler.micro_batch_spans(range(len(part)), micro_batch_size)
        ]
        optimizer.zero_grad()
        for batch in filter(weigh, batches):
            (loss_of(model, batch) * weigh(batch) / sum(map(weigh, batches))).backward()
        optimizer.step()
    return model.state_dict(), step


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)

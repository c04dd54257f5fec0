from collections import namedtuple
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tests.data.datasets import micro_batches
from tests.local.runs import until
from trimtab.data.loader import Loader

Pair = namedtuple("Pair", "tensor label")


def moved(batch, device="meta"):
    loader = Loader([0], 1, collate_fn=lambda _: batch, device=torch.device(device))
    return next(micro_batches(loader, 0, 0, 1, 1))


def test_containers_keep_their_types():
    one = torch.ones(1)
    batch = {"list": [one, None], "tuple": (one,), "pair": Pair(one, "cat")}
    data = moved(batch | {"packed": pack_sequence([one])})
    assert [type(data[key]) for key in batch] == [list, tuple, Pair]
    assert all(value[0].is_meta for value in data.values())
    assert (data["list"][1], data["pair"].label) == (None, "cat")
    assert data["packed"].batch_sizes.is_cpu


def test_a_batch_encoding_stays_one():
    transformers = pytest.importorskip("transformers")
    batch = transformers.BatchEncoding({"input_ids": torch.ones(1)}, n_sequences=2)
    data = moved(batch)
    assert data.input_ids.is_meta
    assert data.n_sequences == 2
    assert batch.input_ids.is_cpu


class Gpu:
    """Stands in for torch.cuda's streams and for the copy, and notes what is asked of them."""

    def __init__(self, monkeypatch):
        self.calls, self.current, self.full = [], "compute", False
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "Stream", lambda _: self)
        monkeypatch.setattr(torch.cuda, "stream", self.on_side_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: self)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pinned(tensor))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, _: self.note("keep", t.item()))

    def note(self, call, value):
        self.calls.append((self.current, call, value))

    @contextmanager
    def on_side_stream(self, _):
        self.current = "side"
        try:
            yield
        finally:
            self.current = "compute"

    def pinned(self, tensor):
        def to(device, non_blocking):
            assert (device.type, non_blocking) == ("cuda", True)
            if self.full:
                raise torch.cuda.OutOfMemoryError
            self.note("copy", tensor.item())
            self.copied = tensor.item()
            return tensor + 100

        return SimpleNamespace(to=to)

    def record_event(self):
        return self.copied

    def wait_event(self, event):
        self.note("wait", event)


def await_sample(loader, position):
    span = range(position, position + 1)
    until(lambda: loader._provider.peek(span) is not None, "the fetch ahead")


def train(gpu, loader, step):
    """One step of two micro-batches. Workers have the next step's ready before it ends."""
    gpu.calls.clear()
    for batch in micro_batches(loader, step, 0, 1, 1):
        gpu.note("use", batch["x"].item())
        if batch["x"] % 2:
            await_sample(loader, 2 * step + 2)
    return gpu.calls


def arrival(value):
    return [("compute", "wait", value), *(("compute", c, value + 100) for c in ("keep", "use"))]


def test_copies_run_on_a_side_stream_and_the_next_steps_begins_early(make_loader, monkeypatch):
    dataset = [{"x": torch.tensor(index)} for index in range(50)]
    loader = make_loader(dataset, 2, shuffle=False, num_workers=1, device="cuda")
    gpu = Gpu(monkeypatch)
    copy = [("side", "copy", value) for value in range(50)]
    assert train(gpu, loader, 0) == [copy[0], *arrival(0), copy[1], *arrival(1), copy[2]]
    assert train(gpu, loader, 1) == [*arrival(2), copy[3], *arrival(3), copy[4]]
    assert train(gpu, loader, 1)[:4] == [copy[2], *arrival(2)]  # A step that is done again.

    for _ in micro_batches(loader, 2, 0, 2, 1):
        await_sample(loader, 6)
        gpu.full = True  # No room to look ahead is no error.
    gpu.full = False
    assert train(gpu, loader, 3)[:4] == [copy[6], *arrival(6)]

from collections import namedtuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from trimtab.data.loader import Loader

Pair = namedtuple("Pair", "tensor label")


def moved(batch, device="meta"):
    loader = Loader([0], 1, collate_fn=lambda _: batch, device=torch.device(device))
    return next(loader.micro_batches(0, 0, 1, 1)).data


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tensors_reach_a_gpu():
    batch = [torch.arange(6), torch.arange(3).expand(2, 3), torch.ones(1, device="cuda")]
    for before, after in zip(batch, moved(batch, "cuda"), strict=True):
        assert after.is_cuda
        assert after.tolist() == before.tolist()

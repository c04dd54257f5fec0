"""Hugging Face's Arrow datasets need no wrapper."""

import random

import pytest
import torch

from tests.data.datasets import micro_batches
from trimtab.data.loader import Loader

datasets = pytest.importorskip("datasets")


def add_noise(rows):
    return {"input_ids": torch.tensor(rows["input_ids"]) + random.randrange(1000)}


@pytest.mark.parametrize("own", [0, 2])
@pytest.mark.parametrize("form", ["torch", "numpy", "transform"])
def test_an_arrow_dataset_works_with_any_workers(make_loader, tmp_path, form, own):
    rows = [[row, row + 1, row + 2] for row in range(40)]
    datasets.Dataset.from_dict({"input_ids": rows}).save_to_disk(tmp_path, num_shards=2)
    dataset = datasets.load_from_disk(str(tmp_path)).select(range(1, 40, 2))
    dataset = (
        dataset.with_transform(add_noise) if form == "transform" else dataset.with_format(form)
    )
    loader = make_loader(dataset, 4, num_workers=own, tunable=True)
    reference = Loader(dataset, 4)
    for step, workers in enumerate([own, 3, 3, 3, 3, 0, 1]):
        loader.retune(workers, 2)
        [ours], [expected] = (micro_batches(each, step, 0, 1, 4) for each in (loader, reference))
        assert torch.equal(ours.data["input_ids"], expected.data["input_ids"])
        assert loader.workers == workers
    assert loader.meter.tokens == 7 * 4 * 3

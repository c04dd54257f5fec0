"""Real streams over local files. Each is a function of (folder, index, count)."""

import json
import random

import numpy as np
import torch

LENGTH = 4  # of a packed sample
FILES, DOCUMENTS = 8, 400  # in each file
reads = []  # an entry for each document that a stream of this process has handled


def write_corpus(folder, documents=DOCUMENTS):
    """Each token is unique, so that no loss or repeat can hide."""
    generator, token = random.Random(0), 0
    for number in range(FILES):
        with open(folder / f"part-{number}.jsonl", "w") as file:
            for _ in range(documents):
                tokens = list(range(token, token := token + generator.randint(1, 9)))
                print(json.dumps({"tokens": tokens}), file=file)
    return folder


def files(folder):
    return sorted(map(str, folder.glob("part-*.jsonl")))


def documents(paths):
    for path in paths:
        with open(path) as file:
            for line in file:
                yield count_read(json.loads(line))["tokens"]


def count_read(row):
    reads.append(None)
    return row


def packing(folder, index, count):
    """A generator, which has no state."""
    left = []
    for tokens in documents(files(folder)[index::count]):
        left += tokens
        while len(left) >= LENGTH:
            yield {"tokens": left[:LENGTH]}
            left = left[LENGTH:]


def with_noise(sample):
    noise = random.random() + np.random.rand() + torch.rand((), dtype=torch.float64).item()
    return sample | {"noise": noise}


def drawing(folder, index, count):
    return map(with_noise, packing(folder, index, count))


class Packer(torch.utils.data.IterableDataset):
    """Its state is exact."""

    def __init__(self, folder, index, count):
        self.lines = [line for path in files(folder)[index::count] for line in lines(path)]
        self.line, self.left = 0, []

    def __iter__(self):
        while len(self.left) >= LENGTH or self.line < len(self.lines):
            if len(self.left) < LENGTH:
                self.left = self.left + count_read(json.loads(self.lines[self.line]))["tokens"]
                self.line += 1
            else:
                sample, self.left = self.left[:LENGTH], self.left[LENGTH:]
                yield {"tokens": sample}

    def state_dict(self):
        return {"line": self.line, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)


def lines(path):
    with open(path) as file:
        return list(file)


class ForgetfulPacker(Packer):
    def state_dict(self):
        return {"line": self.line}


class Reshuffling:
    """Its state omits the generator, which shows only in the next epoch."""

    def __init__(self, folder, index, count):
        self.generator, self.epoch, self.left = random.Random(index), 0, []

    def __iter__(self):
        while self.left or self.epoch < 3:
            if not self.left:
                self.left, self.epoch = self.generator.sample(range(1000), 1000), self.epoch + 1
            yield self.left.pop()

    def state_dict(self):
        return {"epoch": self.epoch, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)


class Seldom:
    """A mixture whose state omits the leftovers of a source that it picks once in 1000 samples."""

    def __init__(self, folder, index, count):
        self.taken, self.rare = 0, ForgetfulPacker(folder, index, count)

    def __iter__(self):
        rare = iter(self.rare)
        while self.taken < 3500:
            self.taken += 1
            yield next(rare) if self.taken % 1000 == 1 else self.taken

    def state_dict(self):
        return {"taken": self.taken, "rare": self.rare.state_dict()}

    def load_state_dict(self, state):
        self.taken = state["taken"]
        self.rare.load_state_dict(state["rare"])


class DrawingPacker(Packer):
    def __iter__(self):
        return map(with_noise, super().__iter__())


def _load(paths):
    import datasets

    return datasets.IterableDataset.from_json(paths, cache_dir=f"{paths[0]}.cache")


def _split(dataset, index, count):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(dataset, index, count)


def _pack(batch):
    tokens = [token for each in batch["tokens"] for token in count_read(each)]
    return {"tokens": [tokens[n : n + LENGTH] for n in range(0, len(tokens) - LENGTH + 1, LENGTH)]}


def _packed(dataset):
    return dataset.map(_pack, batched=True, batch_size=20)


def hf_shuffled(folder, index, count):
    shuffled = _load(files(folder)).shuffle(seed=1, buffer_size=50)
    return _packed(_split(shuffled, index, count))


def hf_shuffled_last(folder, index, count):
    dataset = _split(_packed(_load(files(folder))).shuffle(seed=1, buffer_size=30), index, count)
    dataset.set_epoch(3)
    return dataset


def hf_mixture(folder, index, count):
    import datasets

    halves = files(folder)[:4], files(folder)[4:]
    parts = [_load(each).shuffle(seed=n, buffer_size=20) for n, each in enumerate(halves)]
    mixed = datasets.interleave_datasets(parts, [0.6, 0.4], 2, stopping_strategy="all_exhausted")
    return _packed(_split(mixed, index, count))


def hf_in_arrow(folder, index, count):
    """Tables from the files to the end, with every third row, as for three ranks on 8 files."""
    return _split(_load(files(folder)).shuffle(seed=1, buffer_size=64), index, 3)


def hf_repeated(folder, index, count):
    one = _load(files(folder)[index : index + 1]).shuffle(seed=1, buffer_size=16)
    return _packed(one.repeat(4))


def hf_carrying(folder, index, count):
    """Its function keeps leftover tokens where no state sees them."""
    left = []

    def pack(batch):
        left.extend(token for each in batch["tokens"] for token in count_read(each))
        whole = [left[n : n + LENGTH] for n in range(0, len(left) - LENGTH + 1, LENGTH)]
        del left[: len(whole) * LENGTH]
        return {"tokens": whole}

    return _split(_load(files(folder)), index, count).map(pack, batched=True, batch_size=20)


class HfWrapper:
    """As training frameworks write it."""

    def __init__(self, folder, index, count):
        self.parts = {"data": hf_shuffled(folder, index, count)}

    def __iter__(self):
        return iter(self.parts["data"])

    def state_dict(self):
        return self.parts["data"].state_dict()

    def load_state_dict(self, state):
        self.parts["data"].load_state_dict(state)


def torchdata_loader(folder, index, count, workers=0):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Packer(folder, index, count), batch_size=None, num_workers=workers)


def torchdata_node(folder, index, count):
    from torchdata import nodes

    parts = {name: Packer(folder, 2 * index + n, 2 * count) for n, name in enumerate("ab")}
    sources = {name: nodes.IterableWrapper(each) for name, each in parts.items()}
    weights = {"a": 0.7, "b": 0.3}
    return nodes.MultiNodeWeightedSampler(sources, weights, rank=index, world_size=count)


def torchdata_node_loader(folder, index, count):
    from torchdata import nodes

    return nodes.Loader(torchdata_node(folder, index, count))

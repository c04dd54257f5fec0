"""Read samples from the script's dataset, with the same result in whichever process it runs.

The loader and its workers read micro-batches with a `Fetcher`. The training loops use
`dataset_checksum` to tell one run's data from another's, and streams use `checksum`.
"""

import contextlib
import ctypes
import io
import pickle
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, default_collate

from trimtab.data import generators
from trimtab.data.sampler import SampleOrder

_RECENT_FETCHES = 32
_CHECKSUM_SAMPLES = 16


@dataclass
class Fetcher:
    """Reads a map-style dataset. It reseeds the global generators: see `generators.preserved`."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]
    order: SampleOrder
    collates_randomly: bool = False  # as far as this process has seen

    def __call__(self, span: range) -> Any:
        """Return the collated batch of the samples at these positions of the stream."""
        return self.collate([self.sample(position) for position in span], span)

    def collate(self, samples: list[Any], span: range) -> Any:
        """Return the batch of the samples that have these positions."""
        generators.seed(seed := self.order.collate_seed(span))
        batch = self.collate_fn(samples)
        if self.collate_fn is not default_collate and not self.collates_randomly:
            after = _draw()
            generators.seed(seed)
            self.collates_randomly = _draw() != after
        return batch

    def sample(self, position: int) -> Any:
        """Return the sample at one position of the stream, read with that sample's own seed."""
        index, seed = self.order.sample(position)
        generators.seed(seed)
        return self.dataset[index]


def _draw() -> tuple[float, ...]:
    """Return the next number of each global generator, which shows whether it has been used."""
    numpy = sys.modules.get("numpy")
    drawn = torch.rand((), dtype=torch.float64, device="cpu").item()
    return random.random(), drawn, numpy.random.random() if numpy else 0.0


class FetchCost(NamedTuple):
    """What one fetch took, in whichever process made it."""

    samples: int
    seconds: float
    cpu_seconds: float
    size: int  # of the batch, in bytes
    random: bool = False  # collating it drew random numbers


class FetchCosts:
    """Statistics of the fetches so far, for tuning and for the workers' timeout."""

    def __init__(self) -> None:
        self._recent: deque[FetchCost] = deque(maxlen=_RECENT_FETCHES)
        self.longest_seconds: float | None = None  # of all so far
        self.sample_bytes = 0.0  # in the batch with the largest samples so far
        self.random = False

    def add(self, cost: FetchCost) -> None:
        self._recent.append(cost)
        self.random |= cost.random
        self.longest_seconds = max(self.longest_seconds or 0.0, cost.seconds)
        self.sample_bytes = max(self.sample_bytes, cost.size / max(1, cost.samples))

    def seconds(self, samples: int) -> tuple[float, float]:
        """Return the wall and CPU seconds that so many samples would take, by recent fetches."""
        if not self._recent:
            return 0.0, 0.0
        counted, seconds, cpu_seconds, *_ = map(sum, zip(*self._recent, strict=True))
        scale = samples / max(1, counted)
        return seconds * scale, min(cpu_seconds, seconds) * scale


def dataset_checksum(dataset: Any) -> tuple[int, int]:
    """Return a map-style dataset's length, and a checksum of a few of its samples.

    Unlike a `mutation` fingerprint, it is the same in any process that has the same data. The
    global generators are left as they were.
    """
    length, stream = len(dataset), io.BytesIO()
    pickler = _ChecksumPickler(stream)
    pickler.fast = True  # No memo, which tells equal objects apart.
    if isinstance(dataset, Subset):  # Two folds may differ in few places.
        pickler.dump(dataset.indices)
    total = zlib.crc32(stream.getvalue())
    with generators.preserved():
        for index in range(0, length, length // _CHECKSUM_SAMPLES + 1):
            stream.seek(0)
            stream.truncate()
            generators.seed(index)
            # A sample need not pickle, and one that cannot be read is for the loader to report.
            with contextlib.suppress(Exception):
                pickler.dump(dataset[index])
            total = zlib.crc32(stream.getvalue(), total)
    return length, total


def checksum(thing: Any, earlier: int = 0) -> int:
    """Continue a checksum with an object's contents, as far as they can be pickled."""
    pickler = _ContentPickler(stream := io.BytesIO(), protocol=4)
    pickler.fast = True
    with contextlib.suppress(Exception):
        pickler.dump(thing)
    return zlib.crc32(stream.getbuffer(), earlier)


class _ChecksumPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """Replace tensors, whose pickles hold addresses, and classes, which may not pickle."""
        if isinstance(thing, torch.Tensor):
            dense = thing.detach().to_dense().cpu().contiguous()
            # Any callable would do, since nothing is unpickled.
            return slice, (tuple(dense.shape), ctypes.string_at(dense.data_ptr(), dense.nbytes))
        if isinstance(thing, type | types.FunctionType) and thing is not slice:
            return slice, (thing.__qualname__,)
        return NotImplemented


class _ContentPickler(_ChecksumPickler):
    def reducer_override(self, thing: Any) -> Any:
        """Also replace numpy's arrays and numbers, whose pickles differ between its versions."""
        if (numpy := sys.modules.get("numpy")) and isinstance(thing, numpy.ndarray | numpy.generic):
            contents = thing.tolist() if thing.dtype.hasobject else thing.tobytes()
            return slice, (thing.shape, contents)
        return super().reducer_override(thing)

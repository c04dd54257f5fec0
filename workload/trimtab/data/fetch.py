"""Turns positions of the stream into a collated batch, the same in whichever process it runs."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from trimtab.data.order import Order


@dataclass
class Fetcher:
    """Reads a map-style dataset. It reseeds the global generators: see `generators_preserved`."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]
    order: Order
    collates_randomly: bool = False  # as far as this process has seen

    def __call__(self, span: range) -> Any:
        samples = [self.sample(position) for position in span]
        _seed_generators(seed := self.order.collate_seed(span))
        batch = self.collate_fn(samples)
        if self.collate_fn is not default_collate and not self.collates_randomly:
            after = _draw()
            _seed_generators(seed)
            self.collates_randomly = _draw() != after
        return batch

    def sample(self, position: int) -> Any:
        index, seed = self.order.sample(position)
        _seed_generators(seed)
        return self.dataset[index]


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Put back, on leaving, the generators that a fetch reseeds."""
    numpy = sys.modules.get("numpy")
    python_state = random.getstate()
    torch_state = torch.get_rng_state()
    numpy_state = numpy.random.get_state(legacy=False) if numpy else None
    try:
        yield
    finally:
        random.setstate(python_state)
        torch.set_rng_state(torch_state)
        if numpy:
            numpy.random.set_state(numpy_state)


def _draw() -> tuple[float, ...]:
    numpy = sys.modules.get("numpy")
    drawn = torch.rand((), dtype=torch.float64, device="cpu").item()
    return random.random(), drawn, numpy.random.random() if numpy else 0.0


def _seed_generators(seed: int) -> None:
    # numpy and torch run the same Mersenne Twister on 32 bits of seed. Each gets its own half,
    # or they would draw the same numbers.
    high, low = divmod(seed, 2**32)
    random.seed(seed)
    torch.default_generator.manual_seed(low)  # torch.manual_seed would reseed the GPUs too.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(high)

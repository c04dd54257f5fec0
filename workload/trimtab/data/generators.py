"""The global random number generators: seed them, and put them back as they were.

The loader seeds them for each sample, and the loops for each step and each micro-batch, so that a
draw does not depend on which process makes it, or on what that process has done before.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from trimtab import devices

_CPU = torch.device("cpu")


class _Generator(NamedTuple):
    seed: Callable[[int], object]  # takes 64 bits
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def seed(value: int, device: torch.device = _CPU, only: Collection[str] | None = None) -> None:
    """Seed the host's generators and the device's, or `only` those that are named."""
    for name, generator in _generators(device).items():
        if only is None or name in only:
            generator.seed(value)


def states(device: torch.device = _CPU) -> dict[str, Any]:
    """Return each generator's state by name, for `restore`."""
    return {name: generator.get_state() for name, generator in _generators(device).items()}


def restore(saved: dict[str, Any], device: torch.device = _CPU) -> None:
    generators = _generators(device)
    for name, state in saved.items():
        generators[name].set_state(state)


@contextlib.contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[None]:
    """Restore the generators when the block ends."""
    saved = states(device)
    try:
        yield
    finally:
        restore(saved, device)


def fingerprints() -> dict[str, int]:
    """Return a number for each of the host's generators, equal where two processes' states are.

    torch's number is its seed, since on the CPU a rank's own work, such as making shards, draws
    from it.
    """
    digests = {name: zlib.crc32(pickle.dumps(state)) for name, state in states().items()}
    return digests | {"torch": torch.initial_seed()}


def _generators(device: torch.device) -> dict[str, _Generator]:
    # Not torch.manual_seed, which reseeds every GPU too.
    found = {
        "random": _Generator(random.seed, random.getstate, random.setstate),
        "torch": _of_torch(torch.default_generator),
    }
    if numpy := sys.modules.get("numpy"):
        # numpy and torch run the same Mersenne Twister on 32 bits of seed. torch takes the low
        # half, so numpy gets the high one, or they would draw the same numbers.
        found["numpy"] = _Generator(
            lambda value: numpy.random.seed(value >> 32),
            lambda: numpy.random.get_state(legacy=False),
            numpy.random.set_state,
        )
    if devices.is_gpu(device):
        found["device"] = _of_torch(devices.generator(device))
    return found


def _of_torch(generator: torch.Generator) -> _Generator:
    return _Generator(generator.manual_seed, generator.get_state, generator.set_state)

"""What loading has cost, and how many tokens it has delivered."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_RECENT_FETCHES = 32
_MASKED = -100  # torch's ignore_index
_TOKEN_TYPES = (torch.int64, torch.int32)  # What an embedding takes. Pixels and sound are narrower.


@dataclass
class Meter:
    """Running totals, in the training process, of the micro-batches that it was given."""

    data_seconds: float = 0.0  # waiting for workers, or fetching in this process
    copy_seconds: float = 0.0  # on the host, moving batches to the device
    tokens: int = 0


class Cost(NamedTuple):
    """Of one fetch, in whichever process made it."""

    samples: int
    seconds: float
    cpu_seconds: float
    size: int  # of the batch, in bytes
    random: bool = False  # collating it drew random numbers


class Costs:
    """The latest fetches."""

    def __init__(self) -> None:
        self._recent: deque[Cost] = deque(maxlen=_RECENT_FETCHES)
        self.longest_seconds: float | None = None  # of all so far
        self.sample_bytes = 0.0  # in the batch with the largest samples so far
        self.random = False

    def add(self, cost: Cost) -> None:
        self._recent.append(cost)
        self.random |= cost.random
        self.longest_seconds = max(self.longest_seconds or 0.0, cost.seconds)
        self.sample_bytes = max(self.sample_bytes, cost.size / max(1, cost.samples))

    def seconds(self, samples: int) -> tuple[float, float]:
        """What so many samples would take, and the part of that on a CPU."""
        if not self._recent:
            return 0.0, 0.0
        counted, seconds, cpu_seconds, *_ = map(sum, zip(*self._recent, strict=True))
        scale = samples / max(1, counted)
        return seconds * scale, min(cpu_seconds, seconds) * scale


def count_tokens(data: Any) -> int:
    """The token ids in a batch, without padding if a mask marks it. It never waits for a GPU."""
    if isinstance(data, Mapping) and isinstance(ids := data.get("input_ids"), torch.Tensor):
        mask = data.get("attention_mask")
        if isinstance(mask, torch.Tensor) and is_plain(mask) and mask.shape == ids.shape:
            return int(torch.count_nonzero(mask))
        return ids.numel()
    for tensor in tensors(data):
        if (tensor.is_floating_point() and tensor.dim() > 2) or tensor.dim() > 3:
            return 0  # An image comes first, so the integers after it are its labels.
        if tensor.dtype in _TOKEN_TYPES and tensor.dim() > 1:
            return tensor.numel()
    return 0


def count_targets(data: Any) -> set[int]:
    """How many each sample has: its labels, or else its last integers, that are not masked."""
    labels = data.get("labels") if isinstance(data, Mapping) else None
    mask = data.get("attention_mask") if isinstance(data, Mapping) else None
    if labels is None and isinstance(mask, torch.Tensor):
        labels = mask.where(mask != 0, _MASKED) if mask.dtype in _TOKEN_TYPES else None
    if labels is None:
        labels = next((t for t in reversed([*tensors(data)]) if t.dtype in _TOKEN_TYPES), None)
    if not (
        isinstance(labels, torch.Tensor) and is_plain(labels) and labels.dim() and labels.numel()
    ):
        return set()
    return set((labels != _MASKED).reshape(len(labels), -1).sum(1).tolist())


def tensors(data: Any) -> Iterator[torch.Tensor]:
    """Those in a batch's mappings, lists and tuples."""
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            if not isinstance(item, int | float | str):  # Saves a generator for each.
                yield from tensors(item)


def count_bytes(data: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(data))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is numbers in the host's memory, and nothing more."""
    special = tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    strided = tensor.layout == torch.strided
    return type(tensor) is torch.Tensor and tensor.is_cpu and strided and not special

"""Catch workers whose copies of the state have drifted apart, and name what differs.

Every `PERIOD` steps each rank takes a fingerprint, and adds its `terms` to an all-reduce that the
loop makes anyway. Only if those differ do the ranks `compare` in detail, which forgives rounding:
GPUs of two kinds need not give the same bits. A shard or a pipeline stage is compared among the
ranks that hold it. Buffers are left out, since each rank's own passes change them. Checkpoints
compare their ranks' copies with the same summaries.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import numbers
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trimtab import devices
from trimtab.errors import Fatal
from trimtab.state.capture import Ranks

PERIOD = 4  # steps
NO_TERMS = 0, 0, 0

_SAMPLE_ELEMENTS = 4096  # of a tensor
_TAIL_ITEMS = 1024  # of a list
_HASH_BITS = 19  # so that a sum of 16,384 squares is exact in float64
_MAX_NAMED = 3  # differences, in an error

_SAME_DEVICE_TOLERANCE = 1e-5
_CHUNK_ELEMENTS = 1 << 24


class Summary(NamedTuple):
    """The sum and the norm of a value, by which ranks compare it."""

    total: float
    norm: float
    tolerance: float  # how far another device's may differ, as a share of those two
    device: str = ""  # the device's kind; empty for a Python value


class WeightFingerprint:
    """Samples of one rank's named values, copied without waiting for their device."""

    def __init__(
        self,
        step: int,
        values: Mapping[Ranks | None, Mapping[str, Any]],
        buffers: Collection[str],
        rank: int = 0,
    ) -> None:
        """`values` are grouped by the ranks that hold them, with None for all ranks."""
        self._step, self._rank = step, rank
        self._groups = {ranks: _Samples(step, each, buffers) for ranks, each in values.items()}

    def terms(self) -> tuple[int, int, int]:
        """Return three numbers whose sums over the ranks show whether all copies are equal.

        Two are a hash of what all ranks hold, and its square. The third has the other hashes, with
        factors that add up to 0 among their holders.
        """
        common = balance = 0
        for ranks, samples in self._groups.items():
            if ranks is None:
                common = samples.digest()
            else:
                balance += samples.digest() * (1 - len(ranks) if self._rank == ranks[0] else 1)
        return common, common**2, balance

    def compare(
        self, sums: Sequence[float], rank: int, world: int, gather: Callable[[bytes], list[bytes]]
    ) -> None:
        """Raise `Fatal` on all ranks if a copy differs from that of its first holder.

        Every rank must call it, with the same `sums`, right after the all-reduce that gave them.
        `gather` is an all-gather of bytes, which is called twice if the sums show a difference.
        """
        if agree(sums, world):
            return
        own = {ranks or (0,): samples.summaries() for ranks, samples in self._groups.items()}
        led = {repr(ranks): each for ranks, each in own.items() if ranks[0] == rank}
        firsts, finding = gather(json.dumps(led).encode() if led else b""), ""
        for ranks, ours in own.items():
            first = json.loads(firsts[ranks[0]])[repr(ranks)]
            if names := [name for name in first | ours if differ(first.get(name), ours.get(name))]:
                more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
                finding = f"{ranks[0]} and {rank} differ in {', '.join(names[:_MAX_NAMED])}{more}"
        for each in filter(None, gather(finding.encode())):
            raise Fatal(
                f"ranks {each.decode()}, before step {self._step}. "
                "Every worker must make the same changes to the weights, the learning rates "
                "and state=; and whatever steers those, such as a scheduler, belongs in state="
            )


class _Samples:
    """Samples of values that the same ranks hold."""

    def __init__(self, step: int, values: Mapping[str, Any], buffers: Collection[str]) -> None:
        self._plain: dict[str, Summary] = {}
        samples: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
        for name, leaf in (pair for each in values.items() for pair in _leaves(*each)):
            if not isinstance(leaf, Tensor):
                self._plain[name] = _summarise_plain(leaf)
            elif _is_comparable(leaf) and not is_buffer(name, buffers):
                kind = leaf.device, leaf.dtype
                samples.setdefault(kind, {})[name] = sample(leaf, step // PERIOD)
        self._samples = [
            ({name: len(each) for name, each in alike.items()}, torch.cat(list(alike.values())))
            for alike in samples.values()
        ]

    def digest(self) -> int:
        wide = [flat.double() for _, flat in self._samples]
        facts = self._plain, [(w.sum().item(), w.norm().item()) for w in wide]
        return zlib.crc32(repr(facts).encode()) % (1 << _HASH_BITS)

    def summaries(self) -> dict[str, Summary]:
        summaries = dict(self._plain)
        for sizes, flat in self._samples:
            parts = flat.split(list(sizes.values()))
            summaries |= dict(zip(sizes, map(summarise, parts), strict=True))
        return summaries


def agree(sums: Sequence[float], world: int) -> bool:
    """Return whether the `terms` that have these sums show no copies that differ."""
    return world * int(sums[1]) == int(sums[0]) ** 2 and not sums[2]


def sample(tensor: Tensor, turn: int = 0) -> Tensor:
    """Return evenly spread elements, others in each `turn`. An odd stride reaches every column."""
    stride = tensor.numel() // _SAMPLE_ELEMENTS | 1
    return tensor.detach().reshape(-1)[turn % stride :: stride]


def summarise(tensor: Tensor) -> Summary:
    """Return the summary of all of a tensor's elements."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    tolerance = _tolerance(real.dtype) if real.is_floating_point() else 0.0
    parts: Iterable[Tensor] = [real]
    if not tolerance or real.element_size() == 1:  # types that have no norm
        parts = (each.double() for each in real.reshape(-1).split(_CHUNK_ELEMENTS))
    total = norm = 0.0
    for part in parts:
        wide = torch.promote_types(part.dtype, torch.float32)
        total += part.sum(dtype=wide).item()
        norm = math.hypot(norm, torch.linalg.vector_norm(part, dtype=wide).item())
    return Summary(total, norm, tolerance, _device_kind(tensor.device))


def differ(ours: Sequence[Any] | None, theirs: Sequence[Any] | None) -> bool:
    """Return whether two summaries, as JSON carries them, differ by more than rounding."""
    if ours is None or theirs is None:
        return True
    total, norm, tolerance, device = ours
    if device and device == Summary(*theirs).device:
        tolerance = min(tolerance, _SAME_DEVICE_TOLERANCE)
    slack = tolerance * (abs(total) + norm) if math.isfinite(total + norm) else 0.0
    pairs = zip(ours[:2], theirs[:2], strict=True)
    return any(repr(a) != repr(b) and not abs(a - b) <= slack for a, b in pairs)


def is_buffer(name: str, buffers: Collection[str]) -> bool:
    """Return whether `name` is one of `buffers`, or a copy of one, as in a moving average."""
    parts = name.split(".")
    return any(".".join(parts[start:]) in buffers for start in range(1, len(parts)))


def _leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    """Yield named tensors and plain values. Other objects may rightly differ between processes."""
    if node is None or isinstance(node, Tensor | numbers.Real | str):
        yield name, node
    elif isinstance(node, Mapping):
        for key, value in node.items():
            if isinstance(key, str | int):
                yield from _leaves(f"{name}.{key}", value)
    elif isinstance(node, list | tuple):
        for index in range(len(node))[-_TAIL_ITEMS:]:
            yield from _leaves(f"{name}.{index}", node[index])
    elif dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            yield from _leaves(f"{name}.{field.name}", getattr(node, field.name, None))


def _summarise_plain(value: Any) -> Summary:
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return Summary(float(value), 0.0, _tolerance(torch.float32))  # perhaps a tensor's value
    return Summary(zlib.crc32(str(value).encode(errors="replace")), 0.0, 0.0)


def _is_comparable(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not isinstance(tensor, DTensor)
    return dense and not tensor.is_complex()


def _tolerance(dtype: torch.dtype) -> float:
    return math.sqrt(torch.finfo(dtype).eps) / 4


@functools.cache
def _device_kind(device: torch.device) -> str:
    if devices.is_gpu(device):
        return str(devices.module(device).get_device_name(device))
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"

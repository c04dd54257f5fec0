"""Pick a rank's share of the state, and copy it to the host. `Checkpointer.save` waits for this."""

from __future__ import annotations

import math
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab import devices
from trimtab.state import drift
from trimtab.state.capture import Boxes, Capture, Ranks, Skeleton, Slice

_ALIGNMENT = 64
_SMALL_BYTES = 1 << 20


class Contents(NamedTuple):
    """What shows that the ranks which share the writing of a tensor hold equal copies of it."""

    # For each set of such ranks, a digest of their tensors' names, shapes and types.
    layouts: dict[str, int]
    summaries: dict[str, drift.Summary]  # of this rank's cuts
    expected: list[tuple[int, dict[str, drift.Summary]]]  # the first holder's, of the others' cuts


def share(capture: Capture, rank: int, world: int) -> tuple[Boxes, Callable[[], Contents]]:
    """Return what a rank is to write, and a function that sums up its copies, which takes longer.

    What several ranks hold is laid end to end and cut, between rows, into equal runs of bytes for
    them. Buffers may differ by rank, as batch-norm statistics do, so all are the first holder's. So
    are small extras.
    """
    skeleton, everyone = Skeleton.decode(capture.skeleton), tuple(range(world))
    mine: Boxes = []
    copies: dict[Ranks, dict[str, Slice]] = {
        piece.holders or everyone: {} for piece in capture.slices.values()
    }
    buffers = skeleton.buffers
    for name, piece in capture.slices.items():
        trained = name.startswith("optimizer.") or name[len("model.") :] in skeleton.requires_grad
        extra = name.startswith("extras.") and not drift.is_buffer(name, buffers)
        size, holders = piece.tensor.nbytes, piece.holders or everyone
        if skeleton.specs[name].sharded and not piece.holders:
            mine += [(name, box) for box in piece.boxes(owned=True) if box.tensor.numel()]
        elif piece.shape and ((trained and size) or (extra and size >= _SMALL_BYTES)):
            copies[holders][name] = piece
        elif rank == holders[0] and size:
            mine.append((name, piece))
    cuts = {ranks: _cut(each, len(ranks)) for ranks, each in copies.items()}
    mine += [box for ranks, each in cuts.items() for box in each[ranks.index(rank)]]

    def describe() -> Contents:
        contents = Contents({}, {}, [])
        for ranks, each in cuts.items():
            layout = [
                (name, p.shape, p.offset, p.tensor.dtype) for name, p in copies[ranks].items()
            ]
            contents.layouts[str(_digest(ranks))] = _digest(layout)
            if rank == ranks[0]:
                contents.expected.extend(zip(ranks[1:], map(_summarise, each[1:]), strict=True))
            else:
                contents.summaries.update(_summarise(each[ranks.index(rank)]))
        return contents

    return mine, describe


def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _summarise(boxes: Boxes) -> dict[str, drift.Summary]:
    return {name: drift.summarise(piece.tensor) for name, piece in boxes}


def _cut(replicated: dict[str, Slice], world: int) -> list[Boxes]:
    """Return the rows of the replicated slices for each of so many holders."""
    total = sum(piece.tensor.nbytes for piece in replicated.values())
    edges, start = [total * rank // world for rank in range(world + 1)], 0
    cuts: list[Boxes] = [[] for _ in range(world)]
    for name, piece in replicated.items():
        size, rows = piece.tensor.nbytes, len(piece.tensor)
        for rank in range(bisect_right(edges, start) - 1, bisect_left(edges, start + size)):
            bounds = (min(max(edge - start, 0), size) for edge in edges[rank : rank + 2])
            first, last = (each * rows // size for each in bounds)
            if first < last:
                offset = piece.offset[0] + first, *piece.offset[1:]
                cuts[rank].append((name, Slice(piece.tensor[first:last], piece.shape, offset)))
        start += size
    return cuts


class HostBuffer:
    """Host memory for staging. It is kept between saves, as fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def stage(self, boxes: Boxes) -> Boxes:
        """Return copies on the host, which are valid until the next call."""
        gpus = set(filter(devices.is_gpu, {piece.tensor.device for _, piece in boxes}))
        needed = sum(_padded(piece.tensor) for _, piece in boxes)
        if needed > len(self._memory):
            self._memory = self._memory.new_empty(0)  # so that two never exist at once
            if gpus:
                self._memory = devices.pinned_bytes(needed, next(iter(gpus)))
            else:
                self._memory = self._memory.new_empty(needed)
        staged, position = [], 0
        for name, piece in boxes:
            source = piece.tensor
            # A storage of its own, because `torch.save` writes the whole of a view's.
            storage = self._memory.untyped_storage()[position : position + source.nbytes]
            target = self._memory.new_empty(0, dtype=source.dtype).set_(storage).view(source.shape)
            target.copy_(source, non_blocking=source.device in gpus)
            staged.append((name, Slice(target, piece.shape, piece.offset)))
            position += _padded(source)
        for gpu in gpus:
            devices.module(gpu).current_stream(gpu).synchronize()
        return staged


def _padded(tensor: Tensor) -> int:
    return math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT

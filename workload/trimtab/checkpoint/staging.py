"""Pick a rank's share of the state, and copy it to the host. `Checkpointer.save` waits for this."""

from __future__ import annotations

import math
import zlib
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab import devices
from trimtab.state import drift
from trimtab.state.capture import Boxes, Capture, Skeleton, Slice

_ALIGNMENT = 64
_SMALL_BYTES = 1 << 20


class Contents(NamedTuple):
    """What shows that the parts of a checkpoint are all of one state: rank 0's."""

    layout: int  # a digest of the replicated tensors' names, shapes and types
    # Of this rank's cuts of those. Rank 0 goes on with its own copy of every other rank's.
    summaries: list[dict[str, drift.Summary]]


def share(capture: Capture, rank: int, world: int) -> tuple[Boxes, Contents]:
    """Return what a rank is to write, and the evidence that it is part of rank 0's state.

    Replicated tensors are laid end to end and cut, between rows, into equal runs of bytes. Buffers
    may differ by rank, as batch-norm statistics do, so all are rank 0's. So are small extras.
    """
    skeleton = Skeleton.decode(capture.skeleton)
    mine: Boxes = []
    replicated, buffers = {}, skeleton.buffers
    for name, piece in capture.slices.items():
        trained = name.startswith("optimizer.") or name[len("model.") :] in skeleton.requires_grad
        extra = name.startswith("extras.") and not drift.is_buffer(name, buffers)
        size = piece.tensor.nbytes
        if skeleton.specs[name].sharded:
            mine += [(name, box) for box in piece.boxes(owned=True) if box.tensor.numel()]
        elif piece.shape and ((trained and size) or (extra and size >= _SMALL_BYTES)):
            replicated[name] = piece
        elif rank == 0 and size:
            mine.append((name, piece))

    cuts = _cut(replicated, world)
    checked = [cuts[rank]] if rank else [[], *cuts[1:]]
    summaries = [{name: drift.summarise(piece.tensor) for name, piece in each} for each in checked]
    layout = [(name, piece.shape, piece.tensor.dtype) for name, piece in replicated.items()]
    return mine + cuts[rank], Contents(zlib.crc32(repr((world, layout)).encode()), summaries)


def _cut(replicated: dict[str, Slice], world: int) -> list[Boxes]:
    """Return each rank's rows of the replicated tensors."""
    total = sum(piece.tensor.nbytes for piece in replicated.values())
    edges, start = [total * rank // world for rank in range(world + 1)], 0
    cuts: list[Boxes] = [[] for _ in range(world)]
    for name, piece in replicated.items():
        size, rows = piece.tensor.nbytes, piece.shape[0]
        for rank in range(bisect_right(edges, start) - 1, bisect_left(edges, start + size)):
            bounds = (min(max(edge - start, 0), size) for edge in edges[rank : rank + 2])
            first, last = (each * rows // size for each in bounds)
            if first < last:
                offset = first, *piece.offset[1:]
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

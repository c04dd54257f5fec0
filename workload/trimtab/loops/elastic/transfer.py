"""Copy the state from the ranks that hold it to those that do not, from several donors at once.

It goes in waves. Each receiver of a wave has donors of its own, and is a donor in the next, so a
whole job is filled from one copy in a logarithmic number of waves. Every rank makes every call.
A receiver gets no tensor-parallel shards here: resharding brings them.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trimtab.distributed import collectives
from trimtab.distributed.communicator import Communicator
from trimtab.loops.elastic.replica import Replica
from trimtab.state.capture import Capture

_CHUNK_BYTES = 16 << 20
_MAX_DONORS = 8
_ALIGNMENT = 16  # donors' buffers may differ, so no element may come from two of them


def copy_state(
    group: Communicator, replica: Replica, is_holder: bool, sources: Sequence[int], generation: int
) -> None:
    """Copy the state from `sources`, which hold it, to all other ranks.

    `state_sync` calls it on every rank. A holder that is no source keeps only its shards.
    """
    own = replica.state.capture() if is_holder else None
    first = own.skeleton if own and group.rank == sources[0] else b""
    skeleton = collectives.all_gather_bytes(group, first)[sources[0]]
    local = b""
    if replica.state.local:  # every worker keeps all of it
        first = pickle.dumps(own.local) if own and group.rank == sources[0] else b""
        local = collectives.all_gather_bytes(group, first)[sources[0]]
    layouts = collectives.all_gather(group, [_layout(own) if own else 0])
    donors = [rank for rank in sources if layouts[rank] == layouts[sources[0]]]
    if own and group.rank in donors:
        _fill(group, [each.contiguous() for each in _replicated(own)], donors)
        return
    with replica.changing(generation), torch.no_grad():
        if not is_holder:  # its shards are of another state
            for part in replica.sharding.parts:
                part.hold(())
        capture = replica.state.prepare(skeleton)
        targets = _replicated(capture)
        dense = [each.contiguous() for each in targets]
        _fill(group, dense, donors)
        for target, filled in zip(targets, dense, strict=True):
            if filled is not target:
                target.copy_(filled)
        replica.state.adopt(capture)
        for each in replica.state.local:
            each.load(pickle.loads(local))


def _replicated(capture: Capture) -> list[Tensor]:
    return [each.tensor.detach() for each in capture.slices.values() if not each.stripes]


def _layout(capture: Capture) -> int:
    tensors = [(name, each.shape, each.tensor.dtype) for name, each in capture.slices.items()]
    return zlib.crc32(repr(tensors).encode())


def _fill(group: Communicator, tensors: list[Tensor], donors: list[int]) -> None:
    """Send the donors' bytes of `tensors` to all other ranks, in waves."""
    raw = [each.reshape(-1).view(torch.uint8) for each in tensors if each.numel()]
    waiting = sorted(set(range(group.size)) - set(donors))
    while waiting:
        receivers, waiting = waiting[: len(donors)], waiting[len(donors) :]
        width = min(len(donors) // len(receivers), _MAX_DONORS)
        donors_of = {rank: donors[i * width : (i + 1) * width] for i, rank in enumerate(receivers)}
        chunks = list(_chunks(raw, width))
        for start in range(0, len(chunks), width):
            _deliver(group, donors_of, chunks[start : start + width])
        donors = sorted(donors + receivers)


def _chunks(raw: list[Tensor], at_least: int) -> Iterator[list[Tensor]]:
    """Cut the state into runs of bytes, which are views of it."""
    even = sum(map(len, raw)) // at_least // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT
    limit = min(even, _CHUNK_BYTES)
    chunk: list[Tensor] = []
    size = 0
    for piece in (piece for each in raw for piece in each.split(limit)):
        chunk.append(piece)
        size += len(piece)
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _deliver(
    group: Communicator, donors_of: dict[int, list[int]], chunks: list[list[Tensor]]
) -> None:
    """Make one round, in which the i-th donor of each receiver sends it the i-th chunk."""
    plan = {rank: dict(zip(donors, chunks, strict=False)) for rank, donors in donors_of.items()}
    sent = {rank: each[group.rank] for rank, each in plan.items() if group.rank in each}
    for piece, received in collectives.all_to_all(group, sent, plan.get(group.rank, {})):
        piece.copy_(received)

"""Collectives on integers, bytes and lists of tensors, built on a `Communicator`.

The Elastic loop and tensor parallelism call them. Every rank of the group must make the same calls
in the same order.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trimtab.distributed.communicator import Communicator

ByRank = Mapping[int, Sequence[Tensor]]

_ALIGNMENT = 16  # bytes


def all_gather(group: Communicator, row: Sequence[int]) -> list[list[int]]:
    """Return each rank's row. Every rank must call it, in the same order, with as many integers."""
    table = _start_all_gather(group, row)
    group.wait()
    return table.tolist()


def announce(group: Communicator, row: Sequence[int]) -> None:
    """Take part in an `all_gather` without waiting for it, as this rank's last collective."""
    _start_all_gather(group, row)
    group.skip_wait()


def _start_all_gather(group: Communicator, row: Sequence[int]) -> Tensor:
    table = torch.zeros(group.size, len(row), dtype=torch.int64, device=group.device)
    table[group.rank] = torch.tensor(row)
    group.all_reduce(table)
    return table


def all_gather_bytes(group: Communicator, data: bytes) -> list[bytes]:
    """Return each rank's data, of any length. Every rank must call it, in the same order.

    For a broadcast, all ranks but one pass `b""`.
    """
    sizes = [size for [size] in all_gather(group, [len(data)])]
    buffer = torch.zeros(sum(sizes), dtype=torch.uint8, device=group.device)
    if data:
        buffer.split(sizes)[group.rank].copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    if len(buffer):
        group.all_reduce(buffer)
        group.wait()
    return [bytes(each.tolist()) for each in buffer.cpu().split(sizes)]


def all_to_all(
    group: Communicator, sent: ByRank, expected: ByRank, on_stream: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """Send tensors to some ranks, and receive from others tensors shaped like `expected`.

    Return each expected tensor with what arrived for it, in the order of the senders' ranks.
    `on_stream` waits as `Communicator.wait_on_stream` does.

    Every rank must call it, in the same order, even one that has nothing to send or receive.
    """
    outgoing, send_sizes = _buffer(group, sent)
    incoming, recv_sizes = _buffer(group, expected)
    for tensor, slot in _slots(outgoing, sent):
        slot.copy_(tensor)
    group.all_to_all(outgoing, send_sizes, incoming, recv_sizes)
    if on_stream:
        group.wait_on_stream()
    else:
        group.wait()
    return list(_slots(incoming, expected))


def _buffer(group: Communicator, tensors: ByRank) -> tuple[Tensor, list[int]]:
    """Return an empty byte buffer with room for `tensors`, and each rank's size in bytes."""
    sizes = [sum(map(_padded_bytes, tensors.get(rank, ()))) for rank in range(group.size)]
    return torch.empty(sum(sizes), dtype=torch.uint8, device=group.device), sizes


def _slots(buffer: Tensor, tensors: ByRank) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor, by rank, with its place in `buffer`."""
    position = 0
    for rank in sorted(tensors):
        for tensor in tensors[rank]:
            raw = buffer[position : position + tensor.nbytes]
            yield tensor, raw.view(tensor.dtype).view(tensor.shape)
            position += _padded_bytes(tensor)


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT

"""Where `reading.read` runs for a stream: in the training process, or in a worker of its own.

`Streams` takes the same items from either. A worker reads ahead while the step runs. A thread could
not, since the stream and the step would share the global generators.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Generator
from contextlib import suppress
from functools import partial

import torch

from trimtab.data.streams.position import Position
from trimtab.data.streams.reading import Chunk, Request, read
from trimtab.data.streams.source import Source
from trimtab.data.workers.forkserver import ForkServer, open_descriptors
from trimtab.data.workers.pool import PREFETCH, WorkerTraceback, describe_death
from trimtab.data.workers.process import FetchFailure, end_with_parent
from trimtab.data.workers.transport import Channel, pack

Reader = Generator[Position | Chunk | None, None, None]


class Readers:
    """Opens the streams of a source. Make it before any process group."""

    def __init__(self, source: Source, in_workers: bool) -> None:
        self._source, self._server = source, None
        if in_workers:
            self._server = ForkServer(partial(_serve, source), open_descriptors(), optional=False)

    def open(self, request: Request) -> Reader:
        """Return what `reading.read` yields. Closing it ends its worker."""
        return _receive(self._server, request) if self._server else read(self._source, request)

    def close(self) -> None:
        if self._server:
            self._server.close()


def _receive(server: ForkServer, request: Request) -> Reader:
    number, channel = server.fork(None)
    try:
        for message in (request, *[None] * PREFETCH):  # Each None asks for one more chunk.
            with suppress(ConnectionError):  # The next `receive` reports the death.
                channel.send(message)
        while True:
            try:
                packed, descriptor = channel.receive()
            except (EOFError, OSError) as error:
                raise RuntimeError(describe_death(server, number)) from error
            if isinstance(packed, FetchFailure):
                raise packed.error from WorkerTraceback(f"in a data loader worker\n{packed.trace}")
            try:
                item = packed.open(descriptor)
            finally:
                if descriptor is not None:
                    os.close(descriptor)
            if isinstance(item, Chunk):
                with suppress(ConnectionError):
                    channel.send(None)
            yield item
    finally:
        server.kill(number)
        channel.close()


def _serve(source: Source, channel: Channel, _budget: float | None) -> None:
    """A worker's main loop. It replays without waiting, and reads each chunk once it is wanted."""
    torch.set_num_threads(1)
    end_with_parent()
    multiprocessing.current_process().daemon = False  # A stream may have workers of its own.
    with suppress(EOFError, ConnectionError):
        request, _ = channel.receive()
        _send(source, request, channel)
        while True:  # To close with requests unread could cost the trainer the last items.
            channel.receive()


def _send(source: Source, request: Request, channel: Channel) -> None:
    try:
        for item in read(source, request):
            packed, file = pack(item)
            channel.send(packed, file.fileno() if file else None)
            if file:
                file.close()
            if item is not None:
                channel.receive()
    except Exception as error:  # Also if the trainer has gone, which then hears nothing.
        channel.send(FetchFailure.of(error))

"""How messages and batches travel between the trainer, the fork server and the workers.

A batch travels whole: inside its message if it is small, or else in one file of /dev/shm. torch's
own way makes a file for each tensor, which the trainer must then claim from the busy worker in
several round trips. That way is still used for tensors that are more than plain memory.
"""

import ctypes
import errno
import io
import mmap
import os
import pickle
import socket
import struct
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO

import torch
import torch.multiprocessing  # teaches ForkingPickler about tensors

from trimtab import devices
from trimtab.data.batches import is_plain

_LENGTH = struct.Struct("Q")
_DESCRIPTOR = struct.Struct("i")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

_SMALL_BYTES = 2**14  # A socket holds a dozen of these before its sender has to wait.
_ALIGNMENT = 64
_SHM_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else None


class Channel:
    """One end of a socket pair that carries pickled messages, each with at most one descriptor."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # The script may have set a default timeout.
        self._socket = connection
        self.fileno, self.close = connection.fileno, connection.close

    @classmethod
    def pair(cls) -> "tuple[Channel, Channel]":
        ours, theirs = socket.socketpair()
        return cls(ours), cls(theirs)

    def send(self, message: object, descriptor: int | None = None) -> None:
        body = pickle.dumps(message)
        whole = _LENGTH.pack(len(body)) + body
        rights = []
        if descriptor is not None:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))]
        sent = self._socket.sendmsg([whole], rights, _NO_SIGPIPE)
        if sent < len(whole):
            self._socket.sendall(whole[sent:], _NO_SIGPIPE)

    def receive(self) -> tuple[Any, int | None]:
        """Return the next message and its descriptor (the caller closes it), or raise EOFError."""
        head, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (length,) = _LENGTH.unpack(self._read_exactly(head, _LENGTH.size))
        message = pickle.loads(self._read_exactly(b"", length))
        return message, descriptors[0] if descriptors else None

    def _read_exactly(self, start: bytes, length: int) -> bytes:
        while len(start) < length:
            if not (more := self._socket.recv(length - len(start))):
                raise EOFError
            start += more
        return start


@dataclass(frozen=True)
class SharedBatch:
    """A packed batch: its pickle, followed by the memory of its tensors and arrays."""

    parts: list[slice]
    inline: bytes | None  # None if they are in a file

    @property
    def size(self) -> int:
        return int(self.parts[-1].stop)

    def open(self, descriptor: int | None) -> Any:
        """Return the batch. Large tensors stay in the file, which lives as long as they do."""
        if self.inline is not None:
            memory = memoryview(bytearray(self.inline))
        elif descriptor is None:  # The kernel drops one that the receiver has no room for.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        else:
            memory = memoryview(mmap.mmap(descriptor, self.size))
        pickled, *buffers = (memory[part] for part in self.parts)
        return pickle.loads(pickled, buffers=buffers)


def pack(batch: Any) -> tuple[SharedBatch, BinaryIO | None]:
    """Return the packed batch and its file, if any, which the caller sends and then closes."""
    pickled = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _BatchPickler(pickled, buffers).dump(batch)
    views = [pickled.getbuffer(), *(buffer.raw() for buffer in buffers)]
    if sum(view.nbytes + _ALIGNMENT for view in views) <= _SMALL_BYTES:
        inline = io.BytesIO()
        return SharedBatch(_write(views, inline), inline.getvalue()), None
    file = tempfile.TemporaryFile(dir=_SHM_FOLDER)  # noqa: SIM115
    try:
        return SharedBatch(_write(views, file), None), file
    except OSError as error:
        with suppress(OSError):
            file.close()
        raise OSError(error.errno, f"cannot put a batch in /dev/shm: {error.strerror}") from error


def _write(views: list[memoryview], file: BinaryIO) -> list[slice]:
    parts, end = [], 0
    for view in views:
        start = end + file.write(bytes(-end % _ALIGNMENT))
        end = start + file.write(view)
        parts.append(slice(start, end))
    file.flush()
    return parts


class _BatchPickler(pickle.Pickler):
    """Passes the memory of plain tensors out of band, without a copy."""

    def __init__(self, file: BinaryIO, buffers: list[pickle.PickleBuffer]) -> None:
        self.dispatch_table = ForkingPickler(file).dispatch_table
        super().__init__(file, 5, buffer_callback=buffers.append)

    def reducer_override(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return NotImplemented
        if devices.is_gpu(tensor.device):
            raise TypeError("a loader worker cannot send a tensor that is on a GPU")
        if not is_plain(tensor) or not tensor.numel():
            return NotImplemented
        tensor = tensor.resolve_conj().resolve_neg()
        if _extent(tensor) > 2 * tensor.numel():  # a thin view of something large
            tensor = tensor.contiguous()
        size = _extent(tensor) * tensor.element_size()
        memory: Any = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
        memory.owner = tensor
        buffer = pickle.PickleBuffer(memory)
        return _rebuild_tensor, (buffer, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _extent(tensor: torch.Tensor) -> int:
    """Return how many elements of its storage a tensor spans, from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _rebuild_tensor(
    memory: memoryview, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    flat = torch.frombuffer(memory, dtype=dtype)
    # Small tensors are copied, so that a script that keeps its labels does not keep the whole file.
    return (flat.clone() if len(memory) <= _SMALL_BYTES else flat).as_strided(shape, stride)

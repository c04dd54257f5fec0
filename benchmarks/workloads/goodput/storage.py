"""Simulated storage, whose one bandwidth is shared by all of a job's reads and writes.

It wraps the files that Python opens, and so is the same for every system. The processes queue
through a small file beside the folder, which also counts the bytes.
"""

import builtins
import fcntl
import io
import math
import os
import struct
import time
from pathlib import Path

_QUEUE = struct.Struct("dq")  # when the storage is next free, and the bytes so far
_open = io.open


def limit(folder: Path, bytes_per_second: float) -> None:
    """From now on, this process's binary files under `folder` take their turn."""

    class File(io.FileIO):
        def write(self, data):
            began = time.monotonic()
            return wait(began, super().write(data))

        def readinto(self, buffer):
            began = time.monotonic()
            return wait(began, super().readinto(buffer))

        read, readall = io.RawIOBase.read, io.RawIOBase.readall  # these call `readinto`

    def wait(began: float, size: int) -> int:
        done = _reserve(folder, began, size, size / bytes_per_second)
        time.sleep(max(done - time.monotonic(), 0))
        return size

    def open_file(file, mode="r", *arguments, **options):
        if "b" not in mode or isinstance(file, int) or not str(file).startswith(f"{folder}/"):
            return _open(file, mode, *arguments, **options)
        return (io.BufferedReader if "r" in mode else io.BufferedWriter)(File(file, mode))

    builtins.open = io.open = open_file
    if math.isfinite(bytes_per_second):  # its writes are done as they return, whatever the disk
        os.fsync = lambda _: None


def bytes_moved(folder: Path) -> int:
    queue = folder.with_suffix(".queue")
    return _QUEUE.unpack(queue.read_bytes())[1] if queue.exists() else 0


def _reserve(folder: Path, began: float, size: int, seconds: float) -> float:
    """Join the queue, and return when this transfer ends."""
    queue = os.open(folder.with_suffix(".queue"), os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(queue, fcntl.LOCK_EX)
        free, moved = _QUEUE.unpack(os.pread(queue, _QUEUE.size, 0) or bytes(_QUEUE.size))
        done = max(free, began) + seconds
        os.pwrite(queue, _QUEUE.pack(done, moved + size), 0)
        return done
    finally:
        os.close(queue)

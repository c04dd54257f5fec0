"""Copies of token shards on a local disk, shared by any processes that are given its folder.

One process copies at a time, on a thread, and until it has finished all read the original. A copy
has its original's name, which is the hash of its contents, so it can never be out of date.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.protocol.shards import SHARD_NAME, WIDTHS, Index, Shard

log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**22
_LOOK_AGAIN_SECONDS = 0.1
_TRY_AGAIN_SECONDS = 60.0  # after there was no room
_LEAST_FREE_BYTES = 2**26  # Left on the disk for everything else.

# A file lock is a whole process's, so its threads need one more.
_copying: dict[int, threading.Lock] = {}  # by process id, since a fork may copy one that is held


class ShardCache:
    def __init__(self, folder: Path, most_bytes: int, index: Index) -> None:
        self._folder = folder / "trimtab-shards"  # It deletes nothing outside this.
        self._most_bytes, self._index = most_bytes, index
        self._not_before: dict[Shard, float] = {}
        self._damaged: set[Shard] = set()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardCache, (self._folder.parent, self._most_bytes, self._index)

    def open(self, shard: Shard, source: Path) -> mmap.mmap | None:
        """The local copy. Without one, it sees about making one from the folder `source`."""
        if shard in self._damaged:
            raise ValueError(f"{source / shard.name} is damaged: its SHA-256 is not its name")
        if time.monotonic() < self._not_before.get(shard, 0.0):
            return None
        with suppress(OSError), (self._folder / shard.name).open("rb") as file:
            # Held for as long as it is mapped, since deleting it would then free nothing.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size == self._size(shard):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._not_before[shard] = time.monotonic() + _LOOK_AGAIN_SECONDS
        lock = _copying.setdefault(os.getpid(), threading.Lock())
        if lock.acquire(blocking=False):
            threading.Thread(target=self._fill, args=(shard, source, lock), daemon=True).start()
        return None

    def _size(self, shard: Shard) -> int:
        return shard.tokens * WIDTHS[self._index.dtype]

    def _fill(self, shard: Shard, source: Path, lock: threading.Lock) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "lock").open("a") as turn:
                try:
                    fcntl.lockf(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)  # No fork inherits this kind.
                except (BlockingIOError, PermissionError):
                    return
                if not self._store(shard, source):
                    self._not_before[shard] = time.monotonic() + _TRY_AGAIN_SECONDS
        except OSError as error:
            self._not_before[shard] = time.monotonic() + _TRY_AGAIN_SECONDS
            if not self._warned:
                self._warned = True
                log.warning("cannot cache token shards in %s: %s", self._folder, error)
        finally:
            lock.release()

    def _store(self, shard: Shard, source: Path) -> bool:
        """False if there is no room."""
        target, partial = self._folder / shard.name, self._folder / "partial"
        partial.unlink(missing_ok=True)  # of a process that was killed
        if target.exists() and target.stat().st_size == self._size(shard):
            return True
        target.unlink(missing_ok=True)
        if not self._make_room(self._size(shard)):
            return False
        try:
            if _copy(source / shard.name, partial) == shard.sha256:
                partial.replace(target)
            else:
                self._damaged.add(shard)
        finally:
            partial.unlink(missing_ok=True)
        return True

    def _make_room(self, size: int) -> bool:
        """Delete other datasets' idle shards, oldest first.

        Never this one's: a shuffled epoch wants them all equally, and would copy without end.
        """
        if size > self._most_bytes:
            return False
        held = {
            path: path.stat() for path in self._folder.iterdir() if SHARD_NAME.fullmatch(path.name)
        }
        on_disk = shutil.disk_usage(self._folder).free - _LEAST_FREE_BYTES
        free = min(self._most_bytes - sum(status.st_size for status in held.values()), on_disk)
        ours = {shard.name for shard in self._index.shards}
        for path in sorted(held, key=lambda path: held[path].st_mtime):
            if free < size and path.name not in ours:
                with suppress(OSError), path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                    free += held[path].st_size
        return free >= size


def _copy(source: Path, target: Path) -> str:
    """Returns the SHA-256 of what it copied."""
    digest = hashlib.sha256()
    with source.open("rb") as original, target.open("wb", buffering=0) as copy:
        while chunk := original.read(_CHUNK_BYTES):
            digest.update(chunk)
            while chunk:
                chunk = chunk[copy.write(chunk) :]
        os.fsync(copy.fileno())
    return digest.hexdigest()

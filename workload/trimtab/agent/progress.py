"""Tell whether a script has saved a checkpoint, which is all the progress that we can see of it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import re
import threading
from collections.abc import Iterator

_MAX_FILES = 20_000
_TIMEOUT_SECONDS = 5.0
# Scripts write these beside their checkpoints on every run, also on one that gets nowhere.
_NOT_A_CHECKPOINT = re.compile(
    r"tfevents|wandb|^logs?$|\.(log(\.\d+)?|txt|out|err|csv|jsonl|ya?ml|tmp|lock)$"
)


async def newest_checkpoint(folder: str) -> int | None:
    """The newest modification time under `folder`, or None if its storage does not answer."""
    found: list[int] = []
    # Not the loop's executor, whose threads would keep the agent from exiting on a hung mount.
    scan = threading.Thread(target=lambda: found.append(_newest(folder)), daemon=True)
    scan.start()
    await asyncio.to_thread(scan.join, _TIMEOUT_SECONDS)
    return found[0] if found else None


def _newest(folder: str) -> int:
    return max(itertools.islice(_modification_times(folder), _MAX_FILES), default=0)


def _modification_times(folder: str) -> Iterator[int]:
    for parent, folders, files in os.walk(folder):
        # Newest steps first, so that the limit cuts off old ones.
        kept = (name for name in folders if not _NOT_A_CHECKPOINT.search(name))
        folders[:] = sorted(kept, key=lambda name: (len(name), name), reverse=True)
        for name in files:
            if not _NOT_A_CHECKPOINT.search(name):
                with contextlib.suppress(OSError):
                    yield os.stat(os.path.join(parent, name)).st_mtime_ns

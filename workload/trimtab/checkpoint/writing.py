"""One save, as the background threads carry it out. Ranks meet only through files.

Each rank writes its data and then a receipt, or else a note of its failure. Rank 0 waits for one or
the other from every rank, and then seals the folder or removes it. A loop's last save has no next
one to make up for it, so there each rank tries its own writes again before it gives up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from trimtab.checkpoint import dcp, files
from trimtab.checkpoint.files import Digest
from trimtab.checkpoint.folder import LOCAL, MANIFEST, METADATA, SKELETON, CheckpointError, Folder
from trimtab.checkpoint.manifest import Manifest
from trimtab.checkpoint.staging import Contents
from trimtab.state import drift, skeletons
from trimtab.state.capture import Boxes, Skeleton

log = logging.getLogger(__name__)

PART_TIMEOUT_SECONDS = 60.0  # with no sign of life from the missing ranks
# In a loop's last save, a rank may first have to finish an evaluation of the last step.
LAST_PART_TIMEOUT_SECONDS = 1800.0
GRACE_SECONDS = 1.5  # once the save is abandoned
RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)  # in all, well within rank 0's timeout
_POLL_SECONDS = 0.01, 0.25  # at first, and at most

Result = TypeVar("Result")


@dataclass
class Save:
    """One rank's part in one save. `Checkpointer` runs it on its background thread."""

    folder: Folder
    rank: int
    world: int
    skeleton: bytes
    local: dict[str, bytes]
    request: int
    manifest: Manifest  # but for its files
    awaited: bool = False  # all ranks wait for its end, and for each other
    abandoned: bool = False
    timed_out: bool = False
    retries: int = 0
    problem: str = ""  # once it has ended

    def persist(self, action: Callable[[], Result]) -> Result:
        """Return the result of `action`. In a loop's last save, retry it after a storage error."""
        while True:
            try:
                return action()
            except OSError as error:
                if not self.manifest.ending or self.abandoned or self.retries >= len(RETRY_SECONDS):
                    raise
                log.warning("The last checkpoint failed, and will be tried again: %s", error)
                time.sleep(RETRY_SECONDS[self.retries])
                self.retries += 1

    def write_part(self, boxes: Boxes, contents: Contents) -> None:
        """Write this rank's data file, and then its receipt."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.folder.data_file(self.rank).unlink(missing_ok=True)  # of an attempt that failed
        skeleton = Skeleton.decode(self.skeleton) if self.rank == 0 else None
        path = self.folder.data_file(self.rank)
        items, places, digest = dcp.write_data(path, boxes, skeleton, self.local)
        receipt = {**contents._asdict(), "digest": digest, "items": items, "local": places}
        files.publish(self.folder.receipt_file(self.rank), json.dumps(receipt).encode())

    def report_failure(self, reason: str) -> None:
        """Leave a note for rank 0. On a full disk it may stay empty, which is enough."""
        with contextlib.suppress(OSError):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.data_file(self.rank).unlink(missing_ok=True)
            self.folder.failure_file(self.rank).write_text(reason, errors="replace")

    def finish(self, own_seconds: float) -> None:
        """On rank 0, whose own part took `own_seconds`: leave a whole checkpoint, or nothing."""
        try:
            self.persist(lambda: self._await_parts(self._timeout_seconds(own_seconds)))
            digests = self.persist(self._write_index)
            self.persist(lambda: self._seal(digests))
        except Exception:
            self.folder.remove()
            raise

    def await_end(self, own_seconds: float) -> None:
        """On the other ranks, in a last save: wait until rank 0 seals or removes the folder."""
        pause, longest_pause = _POLL_SECONDS
        deadline = time.monotonic() + self._timeout_seconds(own_seconds)
        with contextlib.suppress(OSError):
            while MANIFEST not in os.listdir(self.folder.path) and time.monotonic() < deadline:
                if self.abandoned:
                    raise CheckpointError("the group broke before it was complete")
                time.sleep(pause)
                pause = min(1.5 * pause, longest_pause)

    def _timeout_seconds(self, own_seconds: float) -> float:
        """Return how long to wait. It grows with this rank's write, as fsync shows no progress."""
        least = LAST_PART_TIMEOUT_SECONDS if self.awaited else PART_TIMEOUT_SECONDS
        return least + 3 * own_seconds

    def _await_parts(self, timeout: float) -> None:
        """Wait for all ranks, even if one has failed, or late ones would make the folder again."""
        folder, ranks = self.folder, range(1, self.world)
        (pause, longest_pause), written = _POLL_SECONDS, -1
        deadline = cutoff = math.inf
        while True:
            now, names = time.monotonic(), set(os.listdir(folder.path))
            failed = [rank for rank in ranks if folder.failure_file(rank).name in names]
            missing = [rank for rank in ranks if folder.receipt_file(rank).name not in names]
            if set(missing) <= set(failed) or now > min(deadline, cutoff):
                break
            if (size := self._bytes_written(missing)) != written:
                written, deadline = size, now + timeout
            if self.abandoned:
                cutoff = min(cutoff, now + GRACE_SECONDS)
            time.sleep(pause)
            pause = min(1.5 * pause, longest_pause)
        if failed:
            reason = folder.failure_file(failed[0]).read_text(errors="replace")
            raise CheckpointError(f"rank {failed[0]}: {reason or 'could not write'}")
        if missing:
            self.timed_out = True
            raise CheckpointError(f"rank {missing[0]} did not write its part in time")

    def _bytes_written(self, ranks: list[int]) -> int:
        total = 0
        for rank in ranks:
            with contextlib.suppress(OSError):
                total += self.folder.data_file(rank).stat().st_size
        return total

    def _write_index(self) -> dict[str, Digest]:
        folder, ranks = self.folder, range(self.world)
        receipts = [json.loads(folder.receipt_file(rank).read_bytes()) for rank in ranks]
        _require_one_state([Contents(*map(each.get, Contents._fields)) for each in receipts])
        items = [dcp.DcpItem(*item) for receipt in receipts for item in receipt["items"]]
        digests = {folder.data_file(rank).name: Digest(*receipts[rank]["digest"]) for rank in ranks}
        # Of ranks that have the same name, the first counts.
        places = {name: at for each in receipts[::-1] for name, at in each["local"].items()}
        parts = {}
        for name in [name for name in places if name.startswith(skeletons.LOCAL_PREFIX)]:
            file, position, length = places.pop(name)
            parts[name] = dcp.read_range(folder.path / file, position, length)
        skeleton = skeletons.merge(self.skeleton, parts)
        whole = Skeleton.decode(skeleton)
        if parts:  # rank 0's file has only its own part of what is no tensor
            (path := folder.data_file(self.world)).unlink(missing_ok=True)
            values, _, digests[path.name] = dcp.write_data(path, [], whole, {})
            items = values + items
        index = {SKELETON: skeleton, METADATA: dcp.encode_metadata(whole, items)}
        if places:
            index[LOCAL] = json.dumps(places).encode()
        return digests | {name: files.publish(folder.path / name, v) for name, v in index.items()}

    def _seal(self, digests: dict[str, Digest]) -> None:
        for rank in range(self.world):
            self.folder.receipt_file(rank).unlink(missing_ok=True)
        self.folder.seal(dataclasses.replace(self.manifest, files=digests).encode())


def _require_one_state(ranks: list[Contents]) -> None:
    """Parts of copies that differ would make a state that no rank ever had."""
    layouts: dict[str, int] = {}
    for each in ranks:
        if any(layouts.setdefault(key, own) != own for key, own in each.layouts.items()):
            raise CheckpointError("the ranks' states hold different tensors")
    for first, each in enumerate(ranks):
        for rank, expected in each.expected:
            for name, summary in expected.items():
                if drift.differ(summary, ranks[rank].summaries.get(name)):
                    raise CheckpointError(f"ranks {first} and {rank} differ in {name}")

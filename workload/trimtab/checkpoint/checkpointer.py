"""Save and load a job's state. There are no collectives: the group may re-form during a write."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.checkpoint import dcp, staging
from trimtab.checkpoint.folder import MANIFEST, SKELETON, CheckpointError, Folder, read_manifest
from trimtab.checkpoint.interval import automatic_interval
from trimtab.checkpoint.shelf import Shelf
from trimtab.checkpoint.writing import Save
from trimtab.protocol import Knobs, Saves
from trimtab.state import Boxes, Capture, TrainingState

log = logging.getLogger(__name__)

VISIBLE_SECONDS = 5.0  # for a new file to show on another machine
_BACKOFF_SECONDS = 2.0, 120.0  # before a request is tried again: at first, and at most
_MAX_REASON_CHARS = 500


class Checkpointer:
    """`saves` and `abandon` are for any thread; the rest is for the training thread."""

    def __init__(self, root: str, knobs: Callable[[], Knobs]) -> None:
        self._root, self._knobs = Path(root).absolute(), knobs
        self._shelf, self._buffer = Shelf(self._root), staging.HostBuffer()
        self._saves, self._updating = Saves(), threading.Lock()
        self._save: Save | None = None  # the latest
        self._thread: threading.Thread | None = None
        self._since = time.monotonic()  # the last save or load
        self._cost: float | None = None
        self._backoff = self._retry_at = 0.0

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def saves(self) -> Saves:
        """Only rank 0 learns whether a save became a checkpoint."""
        return self._saves

    def due(self) -> bool:
        """Never during a write, which the next save would have to wait for."""
        knobs = self._knobs()
        if (interval := knobs.checkpoint_interval) is None:
            history = (knobs.failures, time.time() - knobs.started) if knobs.started else (0, 0.0)
            interval = automatic_interval(self._cost, *history)
        return not self.busy and time.monotonic() - self._since >= interval

    def requested(self) -> int:
        """The request that a save should now answer, or 0."""
        request = self._knobs().checkpoint_request
        in_flight = self.busy and self._save is not None and self._save.request == request
        if in_flight or request == self._saves.request or time.monotonic() < self._retry_at:
            return 0
        return request

    def save(
        self, capture: Capture, *, plan: int, nonce: int, rank: int, world: int, request: int = 0
    ) -> None:
        """Every rank calls this at the same step. Training may go on as soon as it returns."""
        self.wait()
        began = time.monotonic()
        folder = Folder(capture.step, plan, 0, nonce, self._root)
        if self._save and dataclasses.replace(self._save.folder, repeat=0) == folder:
            folder = dataclasses.replace(folder, repeat=self._save.folder.repeat + 1)
        self._save = save = Save(folder, rank, world, capture.skeleton, request)
        boxes, fingerprint = staging.share(capture, rank, world)
        staged: Boxes | Exception
        try:
            staged = self._buffer.stage(boxes)
        except (MemoryError, RuntimeError) as error:  # no room for the buffer
            staged = error
        self._since = time.monotonic()
        self._thread = threading.Thread(
            target=self._write,
            args=(save, staged, fingerprint, self._since - began),
            name="trimtab-checkpoint",
            daemon=False,
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def abandon(self) -> None:
        """The group is broken: give the missing parts of the save in flight only a moment more."""
        if save := self._save:
            save.abandoned = True

    def newest(self) -> str | None:
        """The checkpoint to resume from. It is read whole, so one worker asks for all."""
        reasons: list[str] = []

        def on_skip(reason: str) -> None:
            log.warning("Passing over a checkpoint: %s", reason)
            reasons.append(reason)
            self._update(skipped="; ".join(reasons)[:_MAX_REASON_CHARS])

        if not (folder := self._shelf.newest(on_skip)):
            return None
        self._shelf.trust(folder)
        return str(folder.path)

    def newest_step(self) -> int:
        """Of the finished checkpoints, which are not read; 0 if there is none."""
        return self._shelf.newest_step()

    def load(self, folder: str, state: TrainingState) -> None:
        """Load what `newest` returned, on this worker or another."""
        path = Path(folder)
        read_manifest(path)
        capture = state.prepare((path / SKELETON).read_bytes())
        dcp.read_into(path, capture.slices)
        state.adopt(capture)
        self._since = time.monotonic()
        self._update(step=capture.step, path=folder)

    def mark(self, nonce: int) -> bool:
        """Leave a file for the other workers to see. False if this one could not be the first."""
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            self._marker(nonce).touch(exist_ok=False)
        except OSError as error:
            if error.filename != str(self._marker(nonce)) or error.errno != errno.EEXIST:
                log.warning("Cannot write to the checkpoint folder: %s", error)
            return False
        return True

    def sees(self, nonce: int) -> bool:
        deadline = time.monotonic() + VISIBLE_SECONDS
        while True:
            with contextlib.suppress(OSError):  # NFS caches a failed look-up, but not a listing
                if self._marker(nonce).name in os.listdir(self._root):
                    return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)

    def unmark(self, nonce: int) -> None:
        with contextlib.suppress(OSError):
            self._marker(nonce).unlink()

    def _marker(self, nonce: int) -> Path:
        return self._root / f".trimtab-{nonce:x}"

    def _update(self, **changes: Any) -> None:
        with self._updating:
            self._saves = dataclasses.replace(self._saves, **changes)

    def _write(
        self, save: Save, staged: Boxes | Exception, fingerprint: int, blocked: float
    ) -> None:
        """The background thread. Whatever goes wrong here, training goes on."""
        began, problem = time.monotonic(), ""
        if os.path.exists(save.folder.path / MANIFEST):  # cleaning up would destroy it
            self._conclude(save, f"{save.folder.path.name} exists already")
            return
        try:
            if isinstance(staged, Exception):
                raise staged
            save.write_part(staged, fingerprint)
            self._cost = blocked + time.thread_time()  # the write competes for the processor
        except Exception as error:
            save.report_failure(problem := _describe(error))
        if save.rank == 0:
            try:
                save.finish(time.monotonic() - began)
            except Exception as error:
                problem = problem or _describe(error)
            self._tidy(save.folder, sealed=not problem)
        self._conclude(save, problem)

    def _tidy(self, latest: Folder, sealed: bool) -> None:
        with contextlib.suppress(CheckpointError, OSError):
            self._shelf.sweep(latest)
            if sealed:
                self._shelf.trust(latest)
                self._shelf.prune(self._knobs().checkpoint_keep)

    def _conclude(self, save: Save, problem: str) -> None:
        step, (shortest, longest) = save.folder.step, _BACKOFF_SECONDS
        self._backoff = min(max(2 * self._backoff, shortest), longest) if problem else 0.0
        self._retry_at = time.monotonic() + self._backoff
        if problem:
            log.warning("The checkpoint of step %d failed: %s", step, problem)
            self._update(problem=f"step {step}: {problem}")
        elif save.rank == 0:
            request = save.request or self._saves.request
            self._update(step=step, path=str(save.folder.path), request=request, problem="")
        else:
            self._update(problem="")


def _describe(error: Exception) -> str:
    return (str(error) or type(error).__name__)[:_MAX_REASON_CHARS]

"""A job's checkpoints taken together: which to load, and which to delete."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from trimtab.checkpoint.folder import CheckpointError, Damaged, Folder, read_manifest, verify

_ABANDONED_SECONDS = 24 * 3600.0


class Shelf:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._known_good: dict[Path, object] = {}  # with the stamp that each had then

    def newest(self, on_skip: Callable[[str], None]) -> Folder | None:
        corrupt = []
        for folder in self._list():
            try:
                verify(folder.path)
                return folder
            except Damaged as damage:
                on_skip(str(damage))
                with contextlib.suppress(FileNotFoundError):
                    if folder.complete:
                        corrupt.append(str(damage))
        if corrupt:
            raise CheckpointError(
                f"every checkpoint in {self._root} is damaged ({corrupt[0]}): restore one, or "
                "move them away to start from step 0"
            )
        return None

    def newest_step(self) -> int:
        return next((folder.step for folder in self._list() if folder.complete), 0)

    def trust(self, folder: Folder) -> None:
        """Spare `prune` from reading a checkpoint, for as long as its files stay untouched."""
        with contextlib.suppress(OSError, CheckpointError):
            self._known_good[folder.path] = _stamp(folder)

    def prune(self, keep: int) -> None:
        """Delete what is older than good checkpoints of `keep` different steps."""
        steps: set[int] = set()
        for folder in self._list():
            with contextlib.suppress(OSError, CheckpointError):  # a newer format's is left alone
                if len(steps) < max(keep, 1):
                    if self._is_good(folder):
                        steps.add(folder.step)
                elif folder.complete and not folder.path.is_symlink():
                    with contextlib.suppress(Damaged):
                        read_manifest(folder.path)
                    folder.remove()
                    self._known_good.pop(folder.path, None)

    def sweep(self, latest: Folder) -> None:
        """Delete unfinished folders, but for those of later saves, which peers may have begun."""
        for folder in self._list():
            with contextlib.suppress(OSError):
                passed = _sequence(folder) < _sequence(latest)
                stale = time.time() - folder.path.stat().st_mtime > _ABANDONED_SECONDS
                if (passed or stale) and not folder.complete and not folder.path.is_symlink():
                    folder.remove()

    def _list(self) -> list[Folder]:
        """The newest first."""
        try:
            paths = [self._root / name for name in os.listdir(self._root)]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"cannot list checkpoints: {error}") from None
        folders = (Folder.parse(path) for path in paths if not path.is_file())
        return sorted(filter(None, folders), reverse=True)

    def _is_good(self, folder: Folder) -> bool:
        try:
            if self._known_good.get(folder.path) != (stamp := _stamp(folder)):
                verify(folder.path)
                self._known_good[folder.path] = stamp
        except Damaged:
            return False
        return True


def _sequence(folder: Folder) -> tuple[int, int, int]:
    """The order in which saves begin: a newer Plan may have gone back to an older step."""
    return folder.plan, folder.step, folder.repeat


def _stamp(folder: Folder) -> object:
    manifest = read_manifest(folder.path)
    stats = [(folder.path / name).stat() for name in manifest]
    return manifest, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]

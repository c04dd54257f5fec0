"""A checkpoint as a `StoredState`, which `Checkpointer.load` hands to the training state."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from trimtab.checkpoint import dcp
from trimtab.checkpoint.folder import LOCAL, SKELETON
from trimtab.checkpoint.manifest import Manifest
from trimtab.state.capture import Slice


class StoredCheckpoint:
    """A complete checkpoint, whose checksums rank 0 has verified."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self._path, self.skeleton = path, (path / SKELETON).read_bytes()
        self.local: Mapping[str, bytes] = _Local(path) if LOCAL in manifest.files else {}

    def read_into(self, slices: Mapping[str, Slice]) -> None:
        dcp.read_into(self._path, slices)


class _Local(Mapping[str, bytes]):
    """The ranks' `Capture.local`. The values lie in their data files, and are read on demand."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index: dict[str, tuple[str, int, int]] = json.loads((folder / LOCAL).read_bytes())

    def __getitem__(self, name: str) -> bytes:
        file, position, length = self._index[name]
        return dcp.read_range(self._folder / file, position, length)

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

"""One checkpoint's folder: its name and its files."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trimtab.checkpoint import files
from trimtab.errors import Fatal

MANIFEST = "manifest.json"
METADATA = ".metadata"
SKELETON = "skeleton.pt"
LOCAL = "local.json"  # where in the data files each value of `Capture.local` lies, if there are any

_NAME = re.compile(r"step-(\d+)-plan-(\d+)-([0-9a-f]{16})(?:-(\d+))?")
_OWN_FILE = re.compile(
    r"((manifest|local)\.json|\.metadata|skeleton\.pt|__\d+(_0\.distcp|\.part|\.failed))(\.tmp)?"
)


class CheckpointError(RuntimeError):
    """Checkpoints cannot be used as they are."""


class Refused(CheckpointError, Fatal):
    """Another attempt would meet the same, so the job fails at once."""


class Damaged(CheckpointError):
    """A checkpoint is not what was written, or was never finished."""


@dataclass(frozen=True, order=True)
class Folder:
    """A checkpoint's folder, whose name holds these fields. Folders sort from old to new."""

    step: int
    plan: int
    repeat: int  # earlier saves of this step by the same group
    nonce: int
    root: Path

    @classmethod
    def parse(cls, path: Path) -> Folder | None:
        """Return the folder at that path, or None if its name is no checkpoint's."""
        if not (match := _NAME.fullmatch(path.name)):
            return None
        step, plan, nonce, repeat = match.groups("0")
        folder = cls(int(step), int(plan), int(repeat), int(nonce, 16), path.parent)
        return folder if folder.path == path else None

    @property
    def path(self) -> Path:
        name = f"step-{self.step:09}-plan-{self.plan}-{self.nonce % 2**64:016x}"
        return self.root / (f"{name}-{self.repeat}" if self.repeat else name)

    @property
    def complete(self) -> bool:
        """Whether it has a manifest. Raises if storage cannot tell: incomplete ones get deleted."""
        return MANIFEST in os.listdir(self.path)

    def data_file(self, rank: int) -> Path:
        return self.path / f"__{rank}_0.distcp"

    def receipt_file(self, rank: int) -> Path:
        return self.path / f"__{rank}.part"

    def failure_file(self, rank: int) -> Path:
        return self.path / f"__{rank}.failed"

    def seal(self, manifest: bytes) -> None:
        """Make the checkpoint complete, by publishing its manifest after all else is durable."""
        files.sync_folder(self.path)
        files.publish(self.path / MANIFEST, manifest)
        files.sync_folder(self.path)
        files.sync_folder(self.root)

    def remove(self) -> None:
        """Delete the folder. The manifest goes first, so that no half of it looks complete."""
        with contextlib.suppress(OSError):
            (self.path / MANIFEST).unlink(missing_ok=True)
            for name in filter(_OWN_FILE.fullmatch, os.listdir(self.path)):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()  # fails if someone keeps files of their own there

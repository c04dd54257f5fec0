"""One checkpoint's folder: its name, its files, and the manifest that makes it complete."""

from __future__ import annotations

import contextlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from trimtab.checkpoint import files
from trimtab.checkpoint.files import Digest
from trimtab.errors import Fatal

FORMAT = 1
MANIFEST = "manifest.json"
METADATA = ".metadata"
SKELETON = "skeleton.pt"

_NAME = re.compile(r"step-(\d+)-plan-(\d+)-([0-9a-f]{16})(?:-(\d+))?")
_OWN_FILE = re.compile(
    r"(manifest\.json|\.metadata|skeleton\.pt|__\d+_0\.distcp|__\d+\.part|__\d+\.failed)(\.tmp)?"
)


class CheckpointError(RuntimeError):
    """Checkpoints cannot be used as they are."""


class Refused(CheckpointError, Fatal):
    """Another attempt would meet the same, so the job fails at once."""


class Damaged(CheckpointError):
    """A checkpoint is not what was written, or was never finished."""


@dataclass(frozen=True, order=True)
class Folder:
    """Sorts from the oldest to the newest."""

    step: int
    plan: int
    repeat: int  # earlier saves of this step by the same group
    nonce: int
    root: Path

    @classmethod
    def parse(cls, path: Path) -> Folder | None:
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
        """Raises when the storage cannot tell, since incomplete folders get deleted."""
        return MANIFEST in os.listdir(self.path)

    def data_file(self, rank: int) -> Path:
        return self.path / f"__{rank}_0.distcp"

    def receipt_file(self, rank: int) -> Path:
        return self.path / f"__{rank}.part"

    def failure_file(self, rank: int) -> Path:
        return self.path / f"__{rank}.failed"

    def seal(self, digests: dict[str, Digest]) -> None:
        listed = {name: digest._asdict() for name, digest in digests.items()}
        manifest = {"format": FORMAT, "step": self.step, "files": listed}
        files.sync_folder(self.path)
        files.publish(self.path / MANIFEST, json.dumps(manifest, indent=1).encode())
        files.sync_folder(self.path)
        files.sync_folder(self.root)

    def remove(self) -> None:
        """The manifest goes first, so that no half of a checkpoint looks complete."""
        with contextlib.suppress(OSError):
            (self.path / MANIFEST).unlink(missing_ok=True)
            for name in filter(_OWN_FILE.fullmatch, os.listdir(self.path)):
                (self.path / name).unlink(missing_ok=True)
            self.path.rmdir()  # fails if someone keeps files of their own there


def read_manifest(path: Path) -> dict[str, Digest]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has format {manifest['format']}, and this Trimtab reads up to {FORMAT}: "
                "upgrade Trimtab"
            )
        digests = {name: Digest(**digest) for name, digest in manifest["files"].items()}
    except FileNotFoundError:
        raise Damaged(f"{path.name} was never finished") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{path.name} has an unreadable manifest ({error!r})") from None
    if not {METADATA, SKELETON} <= digests.keys():
        raise Damaged(f"{path.name} has a manifest that leaves out files")
    return digests


def verify(path: Path) -> None:
    """Read every byte of a checkpoint."""
    for name, digest in read_manifest(path).items():
        try:
            if files.read_digest(path / name) != digest:
                raise Damaged(f"{path.name} is corrupt: {name} does not match its checksum")
        except OSError as error:
            raise Damaged(f"{path.name} is corrupt: {name}: {error.strerror}") from None

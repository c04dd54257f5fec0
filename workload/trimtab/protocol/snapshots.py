"""What the operator tells pods about snapshots in memory, and what their agents report of them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SnapshotKnobs:
    """The defaults are those of an operator that knows no snapshots."""

    enabled: bool = False
    every_step: bool = False  # whatever that costs; otherwise as often as is cheap
    faulty: tuple[str, ...] = ()  # pods with a GPU that is marked faulty, which may take none


@dataclass(frozen=True)
class SnapshotReport:
    """A pod's snapshots. It changes seldom; the newest step is `Report.snapshot_step`."""

    held_bytes: float = 0.0  # its own ranks', and those that it mirrors
    lacking_bytes: float = 0.0  # of memory, if that is why it takes none
    problem: str = ""  # why it takes none or mirrors none, for any other cause
    mirrored: bool = False  # its ranks' snapshots go to a pod on another node
    period: int = 0  # steps from one snapshot to the next
    resumed_step: int | None = None  # if the current workers started from a snapshot
    resumed_from_mirror: bool = False  # some of that was lost here, and came from another pod

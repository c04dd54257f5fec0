"""Snapshots in memory: how a TrainingJob's spec asks for them, and what its status says of them."""

from enum import StrEnum

from trimtab_operator.api.base import Model


class SnapshotMode(StrEnum):
    AUTO = "Auto"
    EVERY_STEP = "EveryStep"
    DISABLED = "Disabled"


class SnapshotStatus(Model):
    """The copies of the training state in the pods' memory."""

    active: bool = False
    """Whether every pod takes snapshots."""
    step: int | None = None
    """The newest step that every pod holds. It is stored as often as the job's step."""
    period: int | None = None
    """The steps from one snapshot to the next."""
    pod_bytes: int | None = None
    """The most memory that they take in one pod, with those that it mirrors."""
    mirrored: bool = False
    """Whether every pod's snapshots are also on another node."""
    reason: str | None = None
    """Why they are not active or not mirrored: MemoryLacking, NodeFaulty, OneNode, PodsLost or
    Failed."""
    message: str | None = None
    """The same in words, with the remedy."""
    lacking_bytes: int | None = None
    """With MemoryLacking, the most that one pod lacks."""
    resumes: int = 0
    """How often the workers have resumed from a snapshot."""
    attempt: int | None = None
    """Private. The newest Plan whose workers are known to have started with or without one."""
    resumed_in: int | None = None
    """Private. The newest Plan whose workers resumed from one."""
    interruptions: int = 0
    """Private. The job's interruptions before that attempt."""
    absorbed: int = 0
    """Private. Those of them that ended with a resume from a snapshot."""
    mirrors: dict[str, str] | None = None
    """Private. From a stop until new workers take snapshots: the pods that took the last ones,
    each with its mirror, or with itself if it had none."""

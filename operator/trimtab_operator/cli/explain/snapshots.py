"""Puts `status.snapshots` into words, for `explain`, `status` and `report`."""

from collections.abc import Iterator

from trimtab_operator.api.job import TrainingJob
from trimtab_operator.api.snapshots import SnapshotMode, SnapshotStatus
from trimtab_operator.cli.formatting import sentence
from trimtab_operator.policy.messages import count, memory

_IN_MEMORY_ONLY = (
    "It has no checkpoint, so a suspension, a preemption, or the loss of a pod with its mirror "
    "would lose all its steps. Unless the script names a folder, set spec.checkpoint.path."
)


def summarize(job: TrainingJob) -> str | None:
    """Return one line on the job's snapshots, or None if its loop takes none."""
    if job.spec.remediation.snapshots is SnapshotMode.DISABLED:
        return "off"
    if not (record := job.status.snapshots):
        return None
    parts = [f"none: {record.message}" if record.message else "none yet"]
    if record.active:
        held = "" if job.status.phase.finished else f"step {record.step}; "
        size = f", up to {memory(record.pod_bytes)} in a pod" if record.pod_bytes else ""
        mirrored = "mirrored" if record.mirrored else f"not mirrored: {record.message}"
        parts = [f"{held}{period(record)}{size}; {mirrored}"]
    return "; ".join([*parts, resumes(record)] if record.resumes else parts)


def describe(job: TrainingJob) -> Iterator[str]:
    """Yield what an unfinished job could resume from."""
    if not (record := job.status.snapshots):
        return
    if not record.active:
        yield from [sentence(f"It has no snapshots: {record.message}")] if record.message else ()
        return
    where = "in memory and on another node" if record.mirrored else "in memory"
    yield f"It takes a snapshot {period(record)}, and holds step {record.step} {where}."
    if record.message:
        yield sentence(f"Its snapshots would not outlive a pod: {record.message}")


def advise(job: TrainingJob) -> Iterator[str]:
    """Yield what snapshots leave for a checkpoint to do."""
    status = job.status
    on_disk = job.spec.checkpoint or (status.checkpoint and status.checkpoint.step is not None)
    if status.snapshots and status.snapshots.active and not (on_disk or status.phase.finished):
        yield _IN_MEMORY_ONLY


def period(record: SnapshotStatus) -> str:
    return "every step" if (record.period or 1) == 1 else f"every {record.period} steps"


def resumes(record: SnapshotStatus) -> str:
    return f"{count(record.resumes, 'resume')} from memory"

"""The current Elastic group, and what its workers say of it."""

from collections.abc import Iterator
from dataclasses import replace

from trimtab.protocol import Pace, WorkerReport
from trimtab_operator.policy.draft import Draft

Seat = tuple[str, int]  # a pod, and a local rank


def seats(draft: Draft) -> list[Seat]:
    """In the order of their ranks."""
    if not (group := draft.status.plan.group):
        return []
    absent = set(group.absent)
    every = ((pod, local) for pod in draft.members for local in range(group.processes))
    return [seat for index, seat in enumerate(every) if index not in absent]


def workers(draft: Draft) -> Iterator[tuple[Seat, WorkerReport]]:
    """Those of which something is known. A wait in a group that was abandoned does not count."""
    abandoned = group.abandon if (group := draft.status.plan.group) else 0
    for pod, local in seats(draft):
        if (report := draft.latest_report(pod)) and local < len(report.workers):
            worker = report.workers[local]
            outdated = worker.tried <= abandoned and is_waiting(worker)
            yield (pod, local), replace(worker, pace=Pace.FINE) if outdated else worker


def is_waiting(worker: WorkerReport) -> bool:
    return worker.pace in (Pace.WAITING, Pace.STUCK)

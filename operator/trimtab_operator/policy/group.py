"""The current Elastic group, and what its workers say of it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from trimtab.protocol import Pace, WorkerReport
from trimtab_operator.policy.draft import Draft

Seat = tuple[str, int]  # a pod, and a local rank
Replica = tuple[Seat, ...]


def seats(draft: Draft) -> list[Seat]:
    """In the order of their ranks."""
    if not (group := draft.status.plan.group):
        return []
    absent = set(group.absent)
    every = ((pod, local) for pod in draft.members for local in range(group.processes))
    return [seat for index, seat in enumerate(every) if index not in absent]


def donors(draft: Draft) -> frozenset[Seat]:
    if not (group := draft.status.plan.group):
        return frozenset()
    places = (divmod(index, group.processes) for index in group.donors)
    return frozenset((draft.status.pods[pod], local) for pod, local in places)


def replicas(draft: Draft) -> list[Replica]:
    group, giving = draft.status.plan.group, donors(draft)
    training = (seat for seat in seats(draft) if seat not in giving)
    return [tuple(islice(training, width)) for width in group.widths] if group else []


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

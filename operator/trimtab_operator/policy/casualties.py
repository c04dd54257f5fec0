"""Which workers of an Elastic group have died, hang, or are cut off."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from trimtab.protocol import Cause, Failure, Pace, Stage, WorkerReport
from trimtab_operator.api.base import Mode
from trimtab_operator.policy import losses
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.liveness import Liveness
from trimtab_operator.policy.losses import Loss
from trimtab_operator.policy.retries import Charge
from trimtab_operator.policy.snapshot import Blame, Problem

Seat = tuple[str, int]  # a pod, and a local rank


@dataclass
class Casualties:
    """A group that has any is broken."""

    pods: list[Loss] = field(default_factory=list)
    seats: set[Seat] = field(default_factory=set)
    departure: Problem | None = None  # a worker went with its pod, which was expected
    charge: Charge | None = None

    def __bool__(self) -> bool:
        return bool(self.pods or self.departure or self.charge)


def seats(draft: Draft) -> list[Seat]:
    """The current group, in the order of its ranks."""
    if not (group := draft.status.plan.group):
        return []
    absent = set(group.absent)
    every = ((pod, local) for pod in draft.members for local in range(group.processes))
    return [seat for index, seat in enumerate(every) if index not in absent]


def workers(draft: Draft) -> Iterator[tuple[Seat, WorkerReport]]:
    """The workers of the current group of which something is known."""
    for pod, local in seats(draft):
        if (report := draft.latest_report(pod)) and local < len(report.workers):
            yield (pod, local), report.workers[local]


def find(draft: Draft, liveness: Liveness, lost: list[Loss]) -> Casualties:
    found = Casualties([loss for loss in lost if not loss.graceful])
    _find_dead(draft, found, {loss.pod: loss for loss in lost})
    if not found and all(draft.report(pod) and liveness.heard(pod) for pod in draft.members):
        _find_hung(draft, found)
    return found


def _find_dead(draft: Draft, found: Casualties, lost: dict[str, Loss]) -> None:
    failures = []
    for (pod, local), worker in workers(draft):
        if worker.stage is not Stage.DOWN and worker.born < draft.status.plan.number:
            continue
        found.seats.add((pod, local))
        report = draft.latest_report(pod)
        if pod in lost:
            found.departure = lost[pod].problem
        else:
            failure = (report and report.failure) or Failure(Cause.SIGNAL, "a worker is gone")
            failures.append((failure.precedence, Charge.of(pod, failure)))
    if failures:
        charge = min(failures, key=lambda each: each[0])[1]
        assert charge.pod
        if loss := losses.to_hardware(draft, charge.pod, charge.describe(draft)):
            found.pods.append(loss)
        else:
            found.charge = charge


def _find_hung(draft: Draft, found: Casualties) -> None:
    """A worker hangs only if others wait for it: when all are slow, that is the script's nature."""
    known = dict(workers(draft))
    late = {seat for seat, worker in known.items() if worker.pace is Pace.LATE}
    waiting = {seat for seat, w in known.items() if w.pace in (Pace.WAITING, Pace.STUCK)}
    paces = {worker.pace for worker in known.values() if worker.stage is not Stage.DONE}
    if late and waiting and all(known[seat].stage is Stage.REACHING for seat in late):
        # They cannot reach the store. If they are the many, it is the store that is cut off.
        for pod in sorted({pod for pod, _ in min(late, waiting, key=len)}):
            why = Problem("Partitioned", f"{draft.describe(pod)} is cut off from its peers")
            found.pods.append(Loss(pod, why, Blame.NODE))
    elif late and waiting:
        pod, local = min(late)
        hang = Charge(Problem("Hang", f"local rank {local} keeps its peers waiting"), pod)
        if draft.spec.remediation.mode is Mode.AUTO:
            found.seats, found.charge = late, hang
        else:
            draft.recommend("Regroup", hang.describe(draft))
    elif paces == {Pace.STUCK}:
        found.charge = Charge(Problem("ConnectionLost", "all workers are waiting for each other"))

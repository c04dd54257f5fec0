"""Who should train in an Elastic job, given who can."""

from collections.abc import Collection
from dataclasses import dataclass

from trimtab.protocol import Stage, WorkerReport
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.group import Seat
from trimtab_operator.policy.liveness import Liveness


@dataclass(frozen=True)
class Lineup:
    seats: list[Seat]  # in the order of their ranks
    paused: bool

    @property
    def pods(self) -> list[str]:
        return list(dict.fromkeys(pod for pod, _ in self.seats))


def choose(draft: Draft, liveness: Liveness, lost: Collection[str], out: set[Seat]) -> Lineup:
    """Members keep their order, so the leader and the store move only when they must."""
    able = _able_workers(draft, liveness, lost, out)
    members, spec = set(draft.members), draft.spec
    staying = [pod for pod in able if not draft.departs(pod)]
    cordoned = [pod for pod in able if draft.departs(pod) and not draft.snapshot.pods[pod].ending]
    dying = [pod for pod in able if pod in members and draft.snapshot.pods[pod].ending]
    chosen = (staying + cordoned)[: spec.nodes]
    chosen += dying[: max(spec.fewest_nodes - len(chosen), 0)]

    def has_state(pod: str) -> bool:
        return any(worker.group for worker in able[pod].values())

    if not any(map(has_state, chosen)):  # the last copy stays until it has been handed over
        chosen += [pod for pod in able if has_state(pod)]
    kept = set(chosen)
    seats = [(pod, local) for pod in able if pod in kept for local in able[pod]]
    return Lineup(seats, paused=len(chosen) < spec.fewest_nodes)


def _able_workers(
    draft: Draft, liveness: Liveness, lost: Collection[str], out: set[Seat]
) -> dict[str, dict[int, WorkerReport]]:
    members, able = set(draft.members), {}
    for pod in draft.status.pods:
        report, view = draft.latest_report(pod), draft.snapshot.pods.get(pod)
        if pod in lost or not view:
            continue
        known = dict(enumerate(report.workers if report else ()))
        ready = {local: each for local, each in known.items() if each.stage is not Stage.DOWN}
        whole = liveness.heard(pod) and len(ready) == len(known)
        ready = {local: each for local, each in ready.items() if (pod, local) not in out}
        if ready and (pod in members or whole):
            able[pod] = ready
    return able

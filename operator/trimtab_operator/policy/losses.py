"""Which of a job's pods can no longer be used, and why."""

from collections.abc import Iterable
from dataclasses import dataclass

from trimtab.protocol import State
from trimtab_operator.api.base import Mode
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.liveness import Liveness
from trimtab_operator.policy.snapshot import Blame, Problem


@dataclass(frozen=True)
class Loss:
    pod: str
    problem: Problem
    blame: Blame
    graceful: bool = False  # its workers are sound, and may save before they stop


def find(draft: Draft, liveness: Liveness, pods: Iterable[str]) -> list[Loss]:
    return [loss for pod in pods if (loss := _check(draft, liveness, pod))]


def _check(draft: Draft, liveness: Liveness, pod: str) -> Loss | None:
    def loss(reason: str, what: str, blame: Blame, graceful: bool = False) -> Loss:
        return Loss(pod, Problem(reason, f"{draft.describe(pod)} {what}"), blame, graceful)

    view, report, node = draft.snapshot.pods.get(pod), draft.report(pod), draft.node(pod)
    if view is None:
        # A Plan lists only pods that were seen. Any other has yet to be created.
        gone = pod in draft.members
        return loss("PodDeleted", "was deleted", Blame.INFRASTRUCTURE) if gone else None
    if node.fault and node.cordoned and draft.spec.remediation.mode is Mode.AUTO:
        # No SIGTERM: a script would answer it by saving what a faulty GPU holds.
        return loss("NodeFaulty", f"has a faulty node: {node.fault}", Blame.HARDWARE)
    if ending := view.ending:
        if ending.blame is Blame.UNKNOWN and node.fault:
            return loss("NodeFaulty", f"ended on a faulty node: {node.fault}", Blame.HARDWARE)
        alive = liveness.heard(pod) and not view.exited
        return loss(ending.problem.reason, ending.problem.message, ending.blame, alive)
    if view.revision != draft.spec.revision:
        return loss("SpecChanged", "was made from an earlier spec", Blame.INFRASTRUCTURE, True)
    if report and report.state is State.STUCK:
        return loss("WorkersStuck", "has processes that survive SIGKILL", Blame.NODE)
    if liveness.lost(pod):
        witness = "its node is down" if node.down else "its peers are waiting"
        return loss("NodeSilent", f"is silent, and {witness}", Blame.NODE)
    return None

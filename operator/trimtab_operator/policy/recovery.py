"""The ladder of remedies: restart the workers in place, else replace the pod.

Either begins with a Plan in which nobody trains. `starting` makes the next one, once the old
workers are gone. All that is wrong at one moment is one incident, however many pods it touches.
"""

from trimtab.protocol import MAX_FAILURE_CHARS, Cause, Failure, State
from trimtab_operator.api.base import Mode, seconds
from trimtab_operator.api.status import Phase
from trimtab_operator.policy import losses, retries, roster
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.liveness import SILENCE_SECONDS, Liveness
from trimtab_operator.policy.losses import Loss
from trimtab_operator.policy.snapshot import Blame, Problem

_REASONS = {
    Cause.ERROR: "WorkerError",
    Cause.DEVICE: "DeviceError",
    Cause.SIGNAL: "WorkerKilled",
    Cause.STOPPED: "WorkerStopped",
    Cause.PEER: "ConnectionLost",
    Cause.COMMAND: "InvalidCommand",
}
# Twice in a row in one pod, these point at the pod rather than at the script.
_SUSPICIOUS = {_REASONS[cause] for cause in (Cause.DEVICE, Cause.SIGNAL, Cause.STOPPED)}

_ECHO_SECONDS = 5.0  # how long a broken connection waits for its cause to show
_AVOID_SECONDS = {
    Blame.NODE: 120.0,  # by then Kubernetes has tainted a dead node itself
    Blame.HARDWARE: 3600.0,
}
_DISLIKE_SECONDS = 3600.0
# The least age at which a pod that ended by itself is replaced, so that no hot loop forms.
_PACE_SECONDS, _SPARE_PACE_SECONDS = 5.0, 60.0


def watch_members(draft: Draft) -> None:
    """End the current Plan if any of its pods or workers has failed."""
    liveness = Liveness(draft)
    if lost := losses.find(draft, liveness, draft.members):
        _replace_pods(draft, lost)
    elif failed := _first_failure(draft, liveness):
        _answer_failure(draft, *failed)
    else:
        _watch_for_hang(draft, liveness)
        _recommend_moves(draft)


def watch_standby(draft: Draft) -> None:
    """Replace spares, and pods that wait for the job to start."""
    standby = draft.status.pods[draft.status.plan.size :]
    pace = _SPARE_PACE_SECONDS if draft.training else _PACE_SECONDS
    due = [
        loss
        for loss in losses.find(draft, Liveness(draft), standby)
        if loss.blame in (Blame.INFRASTRUCTURE, Blame.HARDWARE)
        or (loss.blame is Blame.SPEC and not draft.training)  # it ends the job, so there is no loop
        or draft.now - draft.snapshot.pods[loss.pod].created >= pace
    ]
    if due:
        _replace_pods(draft, due)


def _replace_pods(draft: Draft, lost: list[Loss]) -> None:
    first = min(lost, key=lambda loss: loss.blame is Blame.UNKNOWN)
    others = f" (and {len(lost) - 1} more)" if len(lost) > 1 else ""
    why = Problem(first.problem.reason, first.problem.message + others)
    interrupts = first.pod in draft.members
    if interrupts or not draft.training:  # a spare's troubles do not count against the job
        if first.blame is Blame.SPEC:
            draft.finish(Phase.FAILED, first.problem)
            return
        if first.blame is Blame.UNKNOWN:
            ending = draft.snapshot.pods[first.pod].ending
            assert ending, "only a pod's own status leaves the blame unknown"
            retries.charge(draft, ending.problem, first.pod, traceback=ending.detail)
    for loss in lost:
        node = draft.node_name(loss.pod)
        if loss.blame is Blame.HARDWARE:
            retries.refund(draft, node)
        # A cordon keeps pods away by itself, and a person can lift it.
        if loss.blame in _AVOID_SECONDS and not draft.node(loss.pod).cordoned:
            draft.avoid(node, _AVOID_SECONDS[loss.blame], required=True)
    if interrupts:
        _halt(draft, "ReplacePod", why, graceful=all(loss.graceful for loss in lost))
    else:
        draft.record("ReplacePod", why)
    roster.replace(draft, {loss.pod for loss in lost})


def _first_failure(draft: Draft, liveness: Liveness) -> tuple[str, Failure] | None:
    reports = {pod: report for pod in draft.members if (report := draft.report(pod))}
    ages = [r.failed_seconds for r in reports.values() if r.state is State.FAILED]
    failures = [(pod, report.failure) for pod, report in reports.items() if report.failure]
    if not (ages and failures):
        return None
    pod, failure = min(failures, key=lambda each: each[1].precedence)
    if failure.cause is Cause.PEER:
        all_heard = all(map(liveness.heard, draft.members))
        if max(ages) < _ECHO_SECONDS + (0 if all_heard else SILENCE_SECONDS):
            return None
    return pod, failure


def _answer_failure(draft: Draft, pod: str, failure: Failure) -> None:
    reason, summary = _REASONS[failure.cause], failure.summary[:500]
    who = "" if failure.rank is None else f"rank {failure.rank} in "
    why = Problem(reason, f"{who}{draft.describe(pod)}: {summary}")
    automatic = draft.spec.remediation.mode is Mode.AUTO
    if failure.cause is Cause.COMMAND:
        draft.finish(Phase.FAILED, why)
        return
    if (fault := draft.node(pod).fault) and automatic:
        evidence = Problem("NodeFaulty", f"{why.message}; its node is faulty: {fault}")
        _replace_pods(draft, [Loss(pod, evidence, Blame.HARDWARE)])
        return
    last = draft.status.last_failure if draft.status.retries else None
    suspect = last and last.pod == pod and {last.reason, reason} <= _SUSPICIOUS
    traceback = failure.detail[-MAX_FAILURE_CHARS:]
    retries.charge(draft, Problem(reason, summary), pod, failure.rank, traceback)
    again = Problem(reason, f"{why.message}, the second such failure of this pod in a row")
    if suspect and automatic:
        draft.avoid(draft.node_name(pod), _DISLIKE_SECONDS, required=False)
        _halt(draft, "ReplacePod", again)
        roster.replace(draft, {pod})
        return
    if suspect:
        _recommend(draft, "ReplacePod", again)
    _halt(draft, "RestartWorkers", why)


def _watch_for_hang(draft: Draft, liveness: Liveness) -> None:
    timeout = draft.spec.remediation.hang_timeout
    if timeout is None or not all(map(liveness.heard, draft.members)):
        return
    reports = [draft.report(pod) for pod in draft.members]
    quiet = [r.quiet_seconds if r else 0 for r in reports if not r or r.state != State.SUCCEEDED]
    if min(quiet, default=0) < seconds(timeout):
        return
    why = Problem("Hang", f"no worker has written output or begun a collective for {timeout}")
    if draft.spec.remediation.mode is Mode.AUTO:
        retries.charge(draft, why, None)
        _halt(draft, "RestartWorkers", why)
    else:
        _recommend(draft, "RestartWorkers", why)


def _recommend_moves(draft: Draft) -> None:
    """Say so when the job stays on a faulty node: by its own mode, or for want of a cordon."""
    if pod := next((pod for pod in draft.members if draft.node(pod).fault), None):
        node = draft.node(pod)
        kind = "faulty node" if node.cordoned else "faulty node that is not cordoned"
        message = f"{draft.describe(pod)} has a {kind}: {node.fault}"
        _recommend(draft, "ReplacePod", Problem("NodeFaulty", message))


def _recommend(draft: Draft, action: str, why: Problem) -> None:
    if draft.spec.remediation.mode is not Mode.DISABLED:
        draft.record(action, why, recommended=True)


def _halt(draft: Draft, action: str, why: Problem, graceful: bool = False) -> None:
    draft.new_plan(graceful=graceful)
    draft.status.phase = Phase.RECOVERING
    draft.set_condition("Running", False, why)
    draft.record(action, why)

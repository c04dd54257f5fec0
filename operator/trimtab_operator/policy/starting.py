"""From a job in which nobody trains to one that runs: wait for pods, then make the Plan."""

from trimtab.protocol import State
from trimtab_operator.api.base import moment, seconds
from trimtab_operator.api.status import Phase
from trimtab_operator.policy import retries
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.liveness import Liveness
from trimtab_operator.policy.snapshot import Problem

_FIRST_REQUEUE_SECONDS, _LONGEST_REQUEUE_SECONDS = 60, 900


def try_to_start(draft: Draft) -> None:
    liveness, status, size = Liveness(draft), draft.status, draft.spec.nodes
    workers_gone = liveness.workers_gone()
    if workers_gone:
        retries.settle(draft)
    if status.phase.finished:
        return
    ready = {pod for pod in status.pods if _is_ready(draft, liveness, pod)}
    if len(ready) < size:
        draft.set_condition("PodsReady", False, _obstacle(draft, liveness, ready))
        _release_if_half_scheduled(draft)
    elif workers_gone and not retries.backing_off(draft):
        _promote_spares(status.pods, size, ready)
        first, report = draft.snapshot.pods[status.pods[0]], draft.report(status.pods[0])
        assert first.address and report, "a ready pod has both"
        status.restarts += status.plan.number > 0
        status.requeues = 0
        draft.new_plan(size, first.address, report.store_port)
        draft.set_condition("PodsReady", True, Problem("Ready", f"{size} pods are ready"))


def confirm_start(draft: Draft) -> None:
    """The job is Running once every pod has started its workers."""
    started = (State.RUNNING, State.SUCCEEDED)
    reports = map(draft.report, draft.members)
    if draft.status.phase is Phase.RUNNING or not all(r and r.state in started for r in reports):
        return
    if draft.status.phase is Phase.RECOVERING:
        for decision in reversed(draft.status.decisions):
            if decision.recovery_seconds is not None or decision.action == "Start":
                break
            if not decision.recommended:
                decision.recovery_seconds = round(draft.now - decision.time.timestamp(), 2)
    why = Problem("Training", f"plan {draft.status.plan.number} runs on {draft.spec.nodes} pods")
    draft.status.phase = Phase.RUNNING
    draft.set_condition("Running", True, why)
    draft.record("Start", why)


def _is_ready(draft: Draft, liveness: Liveness, pod: str) -> bool:
    view, report = draft.snapshot.pods.get(pod), draft.report(pod)
    usable = view and view.address and not view.ending and view.revision == draft.spec.revision
    return bool(usable and report and report.state is State.IDLE and liveness.heard(pod))


def _promote_spares(pods: list[str], size: int, ready: set[str]) -> None:
    """Swap, so that every other pod keeps its ranks and whatever it has cached for them."""
    vacancies = [index for index in range(size) if pods[index] not in ready]
    spares = [index for index in range(size, len(pods)) if pods[index] in ready]
    for vacancy, spare in zip(vacancies, spares, strict=False):
        pods[vacancy], pods[spare] = pods[spare], pods[vacancy]


def _obstacle(draft: Draft, liveness: Liveness, ready: set[str]) -> Problem:
    if draft.snapshot.refusal:
        return draft.snapshot.refusal
    for pod in draft.status.pods:
        view = draft.snapshot.pods.get(pod)
        if view and (problem := view.ending.problem if view.ending else view.waiting):
            return Problem(problem.reason, f"{draft.describe(pod)} {problem.message}")
        if view and pod not in ready and liveness.silent(pod):
            message = (
                f"the agent in {draft.describe(pod)} has not reached the operator; see its log"
            )
            return Problem("AgentNotConnected", message)
    return Problem("Starting", f"waiting for {draft.spec.nodes} pods to start")


def _release_if_half_scheduled(draft: Draft) -> None:
    """Two jobs that each hold half of a cluster would otherwise wait for each other for ever."""
    status, timeout = draft.status, seconds(draft.spec.scheduling_timeout)
    views = [view for pod in status.pods if (view := draft.snapshot.pods.get(pod))]
    held_since = [view.scheduled for view in views if view.scheduled is not None]
    waiting_since = [view.created for view in views if view.scheduled is None]
    if not (0 < len(held_since) < draft.spec.nodes and (waiting_since or draft.snapshot.refusal)):
        return
    since = max(min(held_since), min(waiting_since, default=0.0))
    if min(draft.now - since, draft.plan_age) < timeout:
        return
    first_wait = min(timeout, _FIRST_REQUEUE_SECONDS)
    wait = min(first_wait * 2 ** min(status.requeues, 10), _LONGEST_REQUEUE_SECONDS)
    obstacle = status.condition("PodsReady")
    why = Problem(
        "SchedulingTimeout",
        f"only {len(held_since)} of {draft.spec.nodes} pods had a node after "
        f"{draft.spec.scheduling_timeout}; released them for {wait}s. "
        f"The obstacle: {obstacle.message if obstacle else 'unknown'}",
    )
    status.pods, status.not_before = [], moment(draft.now + wait)
    status.requeues += 1
    draft.set_condition("PodsReady", False, why)
    draft.record("ReleasePods", why)

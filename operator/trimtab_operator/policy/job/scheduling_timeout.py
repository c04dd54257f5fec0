"""Enforce `schedulingTimeout`: how long a job may hold GPUs with pods that cannot train.

`starting` releases all pods of a job that is blocked. `decide` replaces single pods that are stuck.
"""

from trimtab_operator.api.base import duration_seconds, to_datetime
from trimtab_operator.api.status import DecisionAction
from trimtab_operator.policy.context import ReconcileContext
from trimtab_operator.policy.placement import mirrors
from trimtab_operator.policy.recovery import liveness
from trimtab_operator.policy.snapshot import PodView, Reason

_FIRST_REQUEUE_SECONDS, _LONGEST_REQUEUE_SECONDS = 60, 900
_START_TIMEOUT = "StartTimeout"


def release_if_blocked(ctx: ReconcileContext, needed: int) -> None:
    """Release all pods for a while, if the job has waited too long for `needed` ready ones."""
    if mirrors.hold_only_copy(ctx):  # like a paused Elastic group, it would lose all its steps
        return
    views, stuck, timeout = ctx.views(ctx.standby), _stuck_pods(ctx), ctx.spec.scheduling_timeout
    if stuck and len(views) - len(stuck) < needed and not _has_long_preparation(ctx, views):
        why = Reason(_START_TIMEOUT, f"a pod could not start for {timeout}")
        _release(ctx, why, _avoid_nodes(ctx, stuck))
    elif _is_half_scheduled(ctx, views, needed):
        held, obstacle = sum(bool(each.node) for each in views), ctx.status.condition("PodsReady")
        assert obstacle, "the wait was explained first"
        message = f"only {held} of {ctx.spec.nodes} pods had a node after {timeout}"
        cause = Reason(obstacle.reason, obstacle.message)
        _release(ctx, Reason("SchedulingTimeout", message), cause)


def replace_stuck(ctx: ReconcileContext) -> None:
    """Replace the pods that have failed to start for too long, and keep the others."""
    if stuck := _stuck_pods(ctx):
        cause = _avoid_nodes(ctx, stuck)
        message = f"after {ctx.spec.scheduling_timeout}, {cause.message}"
        ctx.give_up_pods(stuck, Reason(_START_TIMEOUT, message))


def is_backing_off(ctx: ReconcileContext) -> bool:
    """Return whether the job has released its pods and must still wait. End a wait that is over."""
    status = ctx.status
    if status.not_before and ctx.now >= status.not_before.timestamp():
        status.not_before = None
    return status.not_before is not None


def _stuck_pods(ctx: ReconcileContext) -> dict[str, Reason]:
    """Return the pods that have a node and have failed to start for too long, with the reasons."""
    timeout, stuck = duration_seconds(ctx.spec.scheduling_timeout), {}
    for view in ctx.views(ctx.standby):
        if view.waiting and view.failing_seconds >= timeout:
            stuck[view.name] = ctx.pod_reason(view.name, view.waiting.reason, view.waiting.message)
        elif not ctx.training and view.running_since and liveness.is_silent(ctx, view.name):
            silence = ctx.snapshot.agents[view.name].silent_seconds
            if min(silence, ctx.now - view.running_since, ctx.plan_age) >= timeout:
                stuck[view.name] = liveness.explain_silence(ctx, view.name)
    return stuck


def _avoid_nodes(ctx: ReconcileContext, stuck: dict[str, Reason]) -> Reason:
    """Have the next pods try other nodes first, and return the first pod's reason."""
    for pod in stuck:
        ctx.avoid_node_of(pod)
    return next(iter(stuck.values()))


def _has_long_preparation(ctx: ReconcileContext, views: list[PodView]) -> bool:
    """Return whether a pod has long been pulling an image or running an init container."""
    horizon = ctx.now - duration_seconds(ctx.spec.scheduling_timeout)
    busy = (view for view in views if not (view.waiting or view.termination or view.running_since))
    return any(each.scheduled is not None and each.scheduled <= horizon for each in busy)


def _is_half_scheduled(ctx: ReconcileContext, views: list[PodView], needed: int) -> bool:
    """Return whether too few pods have had a node for too long.

    Two jobs that each hold half of a cluster would otherwise wait for each other for ever.
    """
    held_since = [view.scheduled for view in views if view.scheduled is not None]
    waiting_since = [view.created for view in views if view.scheduled is None]
    if not (0 < len(held_since) < needed and (waiting_since or ctx.snapshot.refusal)):
        return False
    since = max(min(held_since), min(waiting_since, default=0.0))
    return min(ctx.now - since, ctx.plan_age) >= duration_seconds(ctx.spec.scheduling_timeout)


def _release(ctx: ReconcileContext, timeout: Reason, cause: Reason) -> None:
    """Give up all pods, with an exponential back-off.

    Unless only nodes are lacking, the condition keeps the reason that the job's owner has to fix.
    """
    status = ctx.status
    first_wait = min(duration_seconds(ctx.spec.scheduling_timeout), _FIRST_REQUEUE_SECONDS)
    wait = min(first_wait * 2 ** min(status.requeues, 10), _LONGEST_REQUEUE_SECONDS)
    message = f"{timeout.message}; released the pods for {wait}s. The obstacle: {cause.message}"
    status.pods, status.not_before = [], to_datetime(ctx.now + wait)
    status.requeues += 1
    reason = timeout.reason if cause.reason == "Unschedulable" else cause.reason
    ctx.set_condition("PodsReady", False, Reason(reason, message))
    ctx.record(DecisionAction.RELEASE_PODS, Reason(timeout.reason, message))

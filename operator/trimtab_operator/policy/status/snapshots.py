"""Keep what status says of the job's snapshots in memory. `decide` calls it."""

from trimtab_operator.policy.context import ReconcileContext


def record_faulty_pods(ctx: ReconcileContext) -> None:
    """List in the Plan the members that may take no snapshot, since their node is faulty.

    A job stays on such a node if the fault is advisory, or its mode is not Auto.
    """
    plan = ctx.status.plan
    faulty = [rank for rank, pod in enumerate(ctx.members) if ctx.node(pod).fault]
    if faulty != (plan.faulty or []):
        plan.faulty, plan.edits = faulty or None, (plan.edits or 0) + 1

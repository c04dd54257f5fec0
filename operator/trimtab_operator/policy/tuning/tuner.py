"""One round of the tuner: obey the spec, judge the trial, and begin the next one or settle.

`decide` calls it in each reconcile. A tuner that has settled rests until the job's speed changes.
"""

from trimtab_operator.api.base import Mode
from trimtab_operator.api.status import DecisionAction
from trimtab_operator.api.tuning import (
    Bounds,
    KnobValues,
    Permission,
    SettledConditions,
    TuningRecord,
)
from trimtab_operator.policy.context import ReconcileContext
from trimtab_operator.policy.placement import mirrors
from trimtab_operator.policy.snapshot import Reason
from trimtab_operator.policy.status import downtime
from trimtab_operator.policy.tuning import knobs, rollback, significance, trials
from trimtab_operator.policy.tuning.measurements import Measurements, measure

_MAX_TRIALS = 24  # before it settles, whatever is left
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 10.0, 3600.0
_WAKE_SPANS = 16
_WAKE_SPEED, _WAKE_DATA_SHARE, _WAKE_FETCH = 1.25, 0.05, 3.0  # changes that are more than noise
_RESTART_SHARE = 0.1  # of the time trained, that a restart for a trial may cost
_NOT_FROM_TRIALS = "revision", "template", "halved", "too_large", "too_large_checkpointed"


def tune(ctx: ReconcileContext) -> Measurements | None:
    """Update `status.tuning`. Return the job's measurements, if they hold for the new settings."""
    status, spec, stored = ctx.status, ctx.spec, ctx.snapshot.job.status.tuning
    if status.phase.finished:  # its knobs, and any trial, stay as it ended with them
        return None
    job = measured = measure(ctx)
    record = ctx.tuning
    # Profiles from before the spec gave or withdrew its permission must not count for after.
    permission_changed = (record.recutting is Permission.SPEC) != spec.tuning.allows_resplitting
    if record.template != spec.revision:
        record, job = TuningRecord(revision=record.revision, template=spec.revision), None
    elif spec.tuning.mode is Mode.DISABLED:
        record = TuningRecord(**{name: getattr(record, name) for name in _NOT_FROM_TRIALS})
    rollback.enforce_permission(ctx, record, job)
    if spec.tuning.mode is Mode.AUTO:
        _obey_bounds(ctx, record, job)
    else:
        record.kept, record.trial = KnobValues(micro_batch_size=record.halved), None
    trial = record.trial
    if trial and (trial.plan not in (None, status.plan.number) or not status.start_time):
        trials.roll_back(ctx, record, Reason("Interrupted", "the job changed meanwhile"))
    before = trials.wanted(stored) if stored else KnobValues()
    if job and trials.wanted(record) == before and not permission_changed:
        _advance(ctx, record, job)
    record.revision += permission_changed or trials.wanted(record) != before
    tunes = job and (job.too_large or spec.tuning.mode is not Mode.DISABLED)
    if status.tuning or record.revision or tunes:
        status.tuning = record
    current = measured and ctx.training and measured.first.settings.revision == record.revision
    return measured if current else None


def _obey_bounds(ctx: ReconcileContext, record: TuningRecord, job: Measurements | None) -> None:
    """Force each knob into the spec's bounds, and end a trial that conflicts with them."""
    spec, trial = ctx.spec.tuning, record.trial
    if trial and any(knobs.bounded(n, v, spec) != v for n, v in trial.change.given().items()):
        trials.roll_back(ctx, record, Reason("OutOfBounds", "spec.tuning no longer allows it"))
    current = job.knobs | (trial.undo if trial else KnobValues()) if job else KnobValues()
    values, forced = (current | record.kept).given(), {}
    for name in KnobValues.model_fields:
        limit = getattr(spec, name)
        if isinstance(limit, Bounds):  # a pinned value needs no report from the workers
            limit = limit.max if limit.max is not None and limit.max == (limit.min or 0) else None
        if limit is not None and limit != getattr(record.kept, name):
            forced[name] = limit
        elif name in values and knobs.bounded(name, values[name], spec) != values[name]:
            forced[name] = knobs.bounded(name, values[name], spec)
    if forced:
        trials.roll_back(ctx, record, Reason("OutOfBounds", "spec.tuning changed meanwhile"))
        change = KnobValues.model_validate(forced)
        message = f"set {trials.describe_change(current, change)}, as spec.tuning asks"
        ctx.record(DecisionAction.RETUNE, Reason("Bounded", message))
        record.kept |= change


def _advance(ctx: ReconcileContext, record: TuningRecord, job: Measurements) -> None:
    if _handle_out_of_memory(ctx, record, job) or ctx.spec.tuning.mode is Mode.DISABLED:
        return
    if trials.needs_restart(job, trials.wanted(record)) and record.restarted_for != record.revision:
        record.restarted_for = record.revision
        message = f"to take micro-batches of {trials.wanted(record).micro_batch_size}"
        ctx.halt(DecisionAction.RESTART_WORKERS, Reason("BatchReshaped", message), graceful=True)
    elif record.trial:
        trials.advance(ctx, record, job)
    elif len(job.spans) >= significance.BASELINE_SPANS and _wake_if_due(ctx, record, job):
        _begin_or_settle(ctx, record, job)


def _handle_out_of_memory(ctx: ReconcileContext, record: TuningRecord, job: Measurements) -> bool:
    """Record a lack of memory that the workers have survived, and return whether it is news.

    Workers that cannot go on smaller are about to crash. That is recorded then, and only once.
    """
    size, known = job.too_large, knobs.too_large(record, job.knobs)
    if not size or job.first.restarts_to_resize or (known and size >= known):
        return False
    rollback.record_out_of_memory(ctx, record, job.knobs, size, redone=True)
    return True


def _begin_or_settle(ctx: ReconcileContext, record: TuningRecord, job: Measurements) -> None:
    """Begin the first affordable trial, or settle if there is nothing left to try."""
    candidates = knobs.propose(job, ctx.spec.tuning, record)
    offered = list(candidates) if record.trials < _MAX_TRIALS else []
    if offered and ctx.spec.tuning.mode is Mode.RECOMMEND:
        best = offered[0]
        message = f"try {trials.describe_change(job.knobs, best.change)}, since {best.message}"
        ctx.record(DecisionAction.RETUNE, Reason(best.reason, message), recommended=True)
    elif offered:
        if due := [each for each in offered if _is_affordable(ctx, job, each.change)]:
            trials.begin(ctx, record, job, due[0])
        return
    record.naps += 1
    record.settled = SettledConditions(
        time=ctx.timestamp,
        step_seconds=significance.summarise(job.spans).seconds,
        data_share=round(job.data_share, 3),
        fetch_seconds=round(job.loading.fetch_seconds, 4),
        workers=len(job.splits),
        generation=ctx.status.observed_generation,
    )


def _is_affordable(ctx: ReconcileContext, job: Measurements, change: KnobValues) -> bool:
    """Return whether a trial is worth any restart that it needs.

    A job that has run for long is likely to run for as long again, and so to repay one.
    """
    if not trials.needs_restart(job, change):
        return True
    if ctx.status.unmet_condition("Checkpointed") and not mirrors.are_current(ctx):
        return False  # the restart would lose steps
    cost = max(ctx.status.start_seconds or 0, downtime.RESTART_SECONDS)
    return ctx.plan_age * _RESTART_SHARE >= cost


def _wake_if_due(ctx: ReconcileContext, record: TuningRecord, job: Measurements) -> bool:
    """Return whether to look for trials. A settled tuner wakes if the conditions have changed."""
    if not (rest := record.settled):
        return True
    if (rest.workers, rest.generation) == (len(job.splits), ctx.status.observed_generation):
        least = min(_FIRST_REST_SECONDS * 2 ** min(record.naps - 1, 10), _LONGEST_REST_SECONDS)
        if ctx.now < rest.time.timestamp() + least or not _has_changed(rest, job):
            return False
    record.settled, record.rejected, record.trials = None, [], 0
    return True


def _has_changed(rest: SettledConditions, job: Measurements) -> bool:
    if len(job.spans) < _WAKE_SPANS:
        return False
    speed = significance.summarise(job.spans[-_WAKE_SPANS:]).seconds / rest.step_seconds
    return (
        max(speed, 1 / speed) >= _WAKE_SPEED
        or job.data_share >= rest.data_share + _WAKE_DATA_SHARE
        or job.loading.fetch_seconds * _WAKE_FETCH < rest.fetch_seconds
    )

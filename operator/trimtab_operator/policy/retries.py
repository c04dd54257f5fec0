"""When to give up: errors that recur with no progress between them."""

import re

from trimtab_operator.api.base import moment
from trimtab_operator.api.status import FailureRecord, Phase
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.snapshot import Problem

# An attempt that ran this long is taken to have made progress, unless its error is a repeat.
_LONG_ATTEMPT_SECONDS = 600.0
# A script that saves as it crashes always seems to make progress.
_MAX_REPEATS = 10
_LONGEST_BACKOFF_SECONDS = 60.0


def charge(
    draft: Draft, problem: Problem, pod: str | None, rank: int | None = None, traceback: str = ""
) -> None:
    """Count an unexplained failure. Call it while the Plan that failed is still the current one."""
    status, last = draft.status, draft.status.last_failure
    repeats = last.repeats + 1 if last and _gist(last.summary) == _gist(problem.message) else 1
    long_attempt = draft.training and draft.plan_age >= _LONG_ATTEMPT_SECONDS
    # The same error after another long attempt may be a bug that lies far beyond the checkpoint.
    status.retries = 0 if long_attempt and repeats == 1 else status.retries + 1
    status.last_failure = FailureRecord(
        time=moment(draft.now),
        reason=problem.reason,
        pod=pod,
        node=draft.node_name(pod) if pod else None,
        rank=rank,
        summary=problem.message,
        traceback=traceback,
        repeats=1 if long_attempt and draft.spec.checkpoint else repeats,
    )


def refund(draft: Draft, node: str | None) -> None:
    """Telemetry lags: the crashes that a faulty node causes come before the proof."""
    if (last := draft.status.last_failure) and last.node == node:
        draft.status.retries = 0


def settle(draft: Draft) -> None:
    """Fail the job if it is out of retries. Whether workers saved is known once they are gone."""
    status, last = draft.status, draft.status.last_failure
    if not (status.retries and last):
        return
    reports = filter(None, map(draft.report, status.pods))
    saved = any(report.saved_in == status.plan.number - 1 for report in reports)
    if saved and not (last.reason == "WorkerError" and last.repeats >= _MAX_REPEATS):
        status.retries = 0
    elif status.retries > draft.spec.remediation.max_retries:
        where = f"rank {last.rank}" if last.rank is not None else last.pod or "the job"
        message = f"{where}: {last.summary} ({status.retries} failures with no progress)"
        draft.finish(Phase.FAILED, Problem("RetriesExhausted", message))


def backing_off(draft: Draft) -> bool:
    retries = draft.status.retries
    return retries > 1 and draft.plan_age < min(2.0 ** (retries - 2), _LONGEST_BACKOFF_SECONDS)


def _gist(summary: str) -> str:
    """An error without the addresses, PIDs and counters that differ each time."""
    return re.sub(r"0x[0-9a-f]+|\d+", "#", summary)

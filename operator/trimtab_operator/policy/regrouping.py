"""The rung above a restart: workers of the Elastic loop re-form in process, and lose no step.

After a fault the old group is abandoned at once. Any other change, such as growing back or leaving
a cordoned node, takes effect when the workers' vote shows that all of them hold the new Plan.
"""

from trimtab.protocol import Level, Stage, State
from trimtab_operator.api.status import GroupRecord, Phase
from trimtab_operator.policy import (
    casualties,
    group,
    lineup,
    losses,
    recovery,
    retries,
    roster,
    starting,
)
from trimtab_operator.policy.casualties import Casualties
from trimtab_operator.policy.draft import Draft
from trimtab_operator.policy.lineup import Lineup
from trimtab_operator.policy.liveness import Liveness
from trimtab_operator.policy.snapshot import Blame, Problem
from trimtab_operator.policy.wording import count


def applies(draft: Draft) -> bool:
    """From the moment that every worker has reached `trimtab.join`, until the script ends."""
    if draft.status.plan.group or not draft.training:
        return draft.regroups
    reports = [draft.report(pod) for pod in draft.members]
    ready = all(r and r.state is State.RUNNING and r.level is Level.ELASTIC for r in reports)
    return ready and not losses.find(draft, Liveness(draft), draft.members)


def watch(draft: Draft) -> None:
    liveness = Liveness(draft)
    lost = losses.find(draft, liveness, draft.status.pods)
    members = set(draft.members)
    own = [loss for loss in lost if loss.pod in members]
    if any(loss.blame is Blame.SPEC or loss.problem.reason == "SpecChanged" for loss in own):
        recovery.watch_members(draft)
        return
    given_up = {loss.pod for loss in own}
    if not all(draft.latest_report(pod) or pod in given_up for pod in members):
        return  # this operator is new. Survivors hold their state until it knows who has any
    found = casualties.find(draft, liveness, own)
    unusable = {loss.pod for loss in lost if not (loss.graceful and loss.pod in members)}
    unusable.update(loss.pod for loss in found.pods)
    wanted = lineup.choose(draft, liveness, unusable, found.seats)
    if _script_has_ended(draft, wanted):
        _release(draft, wanted)
    elif found:
        _recover(draft, found, wanted)
    elif draft.status.retries > draft.spec.remediation.max_retries:  # new pods keep failing
        draft.halt("RestartWorkers", Problem("RetriesExhausted", "no new worker could join"))
    elif not draft.status.plan.group:
        starting.confirm_start(draft)
        draft.status.start_seconds = round(draft.plan_age)
        _seat(draft, wanted)
    elif _is_settled(draft, liveness):
        _announce(draft)
        _adjust(draft, wanted)
    if draft.training:
        recovery.watch_for_trouble(draft, liveness)


def _recover(draft: Draft, found: Casualties, wanted: Lineup) -> None:
    if found.pods:
        why = losses.account(draft, found.pods, charge=True)
    elif found.charge:
        why = found.charge.describe(draft)
        retries.charge(draft, found.charge)
    else:
        assert found.departure
        why = found.departure
    # The last try is a restart, in case it is the surviving processes that are at fault.
    last_try = found.charge and draft.status.retries >= max(draft.spec.remediation.max_retries, 1)
    if last_try or not wanted.seats:
        draft.halt("ReplacePod" if found.pods else "RestartWorkers", why)
    else:
        _seat(draft, wanted, broken=True)
        draft.interrupt("Regroup", Problem(why.reason, f"{why.message}; {_describe(wanted)}"))
    roster.replace(draft, {loss.pod for loss in found.pods})


def _adjust(draft: Draft, wanted: Lineup) -> None:
    record = draft.status.plan.group
    assert record
    if (wanted.seats, wanted.paused) == (group.seats(draft), record.paused):
        return
    kept = set(wanted.pods)
    if leaver := next((pod for pod in draft.members if pod not in kept), None):
        ending = draft.snapshot.pods[leaver].ending
        cause = ending.problem if ending else Problem("NodeCordoned", "has a cordoned node")
        why = Problem(cause.reason, f"{draft.describe(leaver)} {cause.message}")
    else:
        why = Problem("WorkersReady", "more workers are ready")
    _seat(draft, wanted)
    draft.record("Regroup", Problem(why.reason, f"{why.message}; {_describe(wanted)}"))


def _is_settled(draft: Draft, liveness: Liveness) -> bool:
    """Whether the current Plan's group has formed, and has its state."""
    groups = {worker.group for _, worker in group.workers(draft)}
    return groups == {draft.status.plan.number} and all(map(liveness.heard, draft.members))


def _announce(draft: Draft) -> None:
    record, status = draft.status.plan.group, draft.status
    pods = count(status.plan.size, "pod")
    if record and record.paused:
        message = f"holding the state on {pods}; minNodes is {draft.spec.fewest_nodes}"
        status.phase = Phase.RECOVERING
        draft.set_condition("Running", False, Problem("WaitingForCapacity", message))
        starting.explain_wait(draft)
    elif status.phase is not Phase.RUNNING or status.decisions[-1].action == "Regroup":
        starting.announce_running(draft, count(len(group.seats(draft)), "worker"))
        draft.set_condition("PodsReady", True, Problem("Ready", f"training on {pods}"))


def _script_has_ended(draft: Draft, wanted: Lineup) -> bool:
    """On the leader, which saves the result, and on every other worker that is still alive."""
    kept = set(wanted.seats)
    alive = [(seat, each) for seat, each in group.workers(draft) if each.group and seat in kept]
    whole = _whole_pods(draft, wanted)
    ended = all(worker.stage is Stage.DONE for _, worker in alive)
    return ended and any(worker.leader and pod in whole for (pod, _), worker in alive)


def _whole_pods(draft: Draft, wanted: Lineup) -> set[str]:
    """The members in which every worker is able to exit with 0."""
    reports = {pod: draft.latest_report(pod) for pod in set(wanted.pods) & set(draft.members)}
    return {p for p, r in reports.items() if r and all(w.stage != Stage.DOWN for w in r.workers)}


def _release(draft: Draft, wanted: Lineup) -> None:
    whole = _whole_pods(draft, wanted)
    _seat(draft, Lineup([seat for seat in wanted.seats if seat[0] in whole], False), released=True)


def _seat(draft: Draft, wanted: Lineup, broken: bool = False, released: bool = False) -> None:
    status, old, pods = draft.status, draft.status.plan, wanted.pods
    host, local = wanted.seats[0]
    report = draft.latest_report(host)
    assert report, "a lineup has only workers that were reported"
    processes, port = len(report.workers), report.workers[local].store_port
    taken = set(wanted.seats)
    every = ((pod, rank) for pod in pods for rank in range(processes))
    record = GroupRecord(
        attempt=old.group.attempt if old.group else old.number,
        processes=processes,
        absent=[index for index, seat in enumerate(every) if seat not in taken],
        abandon=old.number if broken else old.group.abandon if old.group else 0,
        paused=wanted.paused,
        released=released,
    )
    gone = {pod for pod in draft.members if draft.departs(pod)}.union(pods)
    status.pods = pods + [pod for pod in status.pods if pod not in gone]
    draft.new_plan(len(pods), draft.snapshot.pods[host].address or "", port, group=record)


def _describe(wanted: Lineup) -> str:
    doing = "holding the state on" if wanted.paused else "going on with"
    return f"{doing} {count(len(wanted.seats), 'worker')}"

"""Which of a node's faults are its own, and which nodes the budget and the breaker let go."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from trimtab_operator.api.base import Mode
from trimtab_operator.policy.quarantine.evidence import Evidence
from trimtab_operator.policy.quarantine.notices import Reason
from trimtab_operator.policy.quarantine.record import Hold
from trimtab_operator.policy.quarantine.settings import CordonSettings
from trimtab_operator.policy.quarantine.survey import Memory, Node
from trimtab_operator.policy.signals import Fault

STORM_SECONDS = 600.0


@dataclass(frozen=True)
class Blame:
    """The faults that show now, and that nobody has dealt with."""

    open: tuple[Fault, ...]
    excused: tuple[Fault, ...]
    blamed: tuple[Fault, ...]  # the hard ones first


def assign(evidence: Evidence, memory: Memory) -> Blame:
    handled = record.handled if (record := evidence.node.record) else []
    faults = tuple(fault for fault in evidence.faults if fault.key not in handled)
    # An excuse lasts, since the job may end and the other nodes' faults may age first.
    excused = tuple(
        f for f in faults if f.symptom in evidence.shared or (f.key, Reason.SHARED) in memory.told
    )
    # Exporters are not scraped together, so a symptom waits one pass for others to show it too.
    blamed = (f for f in faults if f not in excused and (not f.symptom or f.key in memory.seen))
    return Blame(faults, excused, tuple(sorted(blamed, key=lambda fault: fault.soft)))


def holds(
    nodes: Collection[Node], blames: Mapping[str, Blame], settings: CordonSettings, now: float
) -> dict[str, Hold]:
    """For each node that has earned a cordon and is not to get one, why not."""
    num_nodes = sum(settings.covers(node.labels) for node in nodes)
    due = [node for node in nodes if blames[node.name].blamed and not node.unschedulable]
    onsets = {node.name: node.cordon.since.timestamp() for node in nodes if node.cordon}
    onsets |= {node.name: _onset(node, now) for node in due}
    storm = _storm(onsets, settings.storm_limit(num_nodes))
    spent = {node.name for node in nodes if node.spends_budget}
    held = {}
    for node in sorted(due, key=lambda node: (blames[node.name].blamed[0].soft, node.name)):
        if node.record is None:
            held[node.name] = Hold.UNREADABLE
        elif settings.mode is not Mode.AUTO:
            held[node.name] = Hold.RECOMMENDED
        # The breaker keeps its hold, or the last nodes of a fading storm would be cordoned.
        elif node.name in storm or _hold(node) is Hold.STORM:
            held[node.name] = Hold.STORM
        elif len(spent - {node.name}) >= settings.limit(num_nodes):
            held[node.name] = Hold.NO_BUDGET
        else:
            spent.add(node.name)
    return held


def _hold(node: Node) -> Hold | None:
    return node.record.suspicion.hold if node.record and node.record.suspicion else None


def _onset(node: Node, now: float) -> float:
    suspicion = node.record.suspicion if node.record else None
    return suspicion.since.timestamp() if suspicion and suspicion.hold else now


def _storm(onsets: Mapping[str, float], limit: int) -> set[str]:
    """The nodes that turned faulty in a span in which more than `limit` did."""
    names, times = sorted(onsets, key=onsets.__getitem__), sorted(onsets.values())
    caught: set[str] = set()
    for first, time in enumerate(times):
        end = bisect_right(times, time + STORM_SECONDS)
        if end - first > limit:
            caught.update(names[first:end])
    return caught

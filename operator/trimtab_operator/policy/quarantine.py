"""Which nodes to cordon.

Whatever must outlive the operator is in a Record on the Node: whose cordon it is, and which events
have been dealt with. Memory holds the rest, and losing it costs one pass and a repeated Event.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationError

from trimtab_operator.api.base import GROUP, Mode, Model, moment
from trimtab_operator.policy.signals import Fault, Reading, gpu_of

RECORD_ANNOTATION = f"{GROUP}/record"
CORDONED_LABEL = f"{GROUP}/cordoned"

Count = Annotated[int, Field(ge=0, strict=True)]
Percentage = Annotated[str, Field(pattern=r"^(100|[1-9]?[0-9])%$")]


class CordonSettings(Model):
    model_config = ConfigDict(extra="forbid")

    mode: Mode = Mode.AUTO
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of the nodes in scope. Empty means every node."""
    budget: Count | Percentage = "10%"
    """The most nodes that Trimtab may hold cordoned."""
    breaker: Count | Percentage = "5%"
    persistence_seconds: int = 240
    probation_seconds: int = 3600
    conditions: list[str] = Field(default_factory=list)
    labels: list[str] = Field(default_factory=list)

    def covers(self, labels: Mapping[str, str]) -> bool:
        return self.mode is not Mode.DISABLED and self.node_selector.items() <= labels.items()

    def limit(self, num_nodes: int) -> int:
        if isinstance(self.budget, int):
            return self.budget
        percent = int(self.budget.removesuffix("%"))
        return max(1, num_nodes * percent // 100) if percent else 0


class Cordon(Model):
    since: datetime
    evidence: str
    faults: dict[str, str] | None = None
    """The evidence of each event that is not known to be over, by key. None if it is unknown."""


class Record(Model):
    version: Literal[1]
    cordon: Cordon | None = None
    """Set while the node's cordon is Trimtab's."""
    handled: list[str] = Field(default_factory=list)
    """The keys of events that are never to be acted on again."""


def parse_record(annotation: str | None) -> Record | None:
    """None for a record that is damaged, or of another version."""
    try:
        return Record(version=1) if annotation is None else Record.model_validate_json(annotation)
    except ValidationError:
        return None


@dataclass(frozen=True)
class Node:
    name: str
    labels: Mapping[str, str]
    unschedulable: bool
    record: Record | None  # None if unreadable
    in_doubt: bool = False  # a cordon was sent, and may yet turn out to have landed

    @property
    def spends_budget(self) -> bool:
        may_be_ours = self.record is None or self.record.cordon is not None
        return self.in_doubt or (self.unschedulable and may_be_ours)


class Reason(StrEnum):
    """The reasons of the Events that Trimtab leaves on a Node."""

    CORDONED = "Cordoned"
    RELEASED = "CordonReleased"
    RECOMMENDED = "CordonRecommended"
    NO_BUDGET = "CordonBudgetExhausted"
    SHARED = "SharedFault"
    UNREADABLE = "RecordUnreadable"


_WHY_NOT = {
    Reason.RECOMMENDED: "Trimtab would cordon this node, but cordon.mode is Recommend.",
    Reason.NO_BUDGET: "Not cordoned, because cordon.budget is used up.",
    Reason.SHARED: "No node is blamed, because it shows across a job or most of the fleet.",
    Reason.UNREADABLE: f"Not cordoned, because {RECORD_ANNOTATION} is damaged or too new.",
}


@dataclass(frozen=True)
class Notice:
    reason: Reason
    message: str


@dataclass(frozen=True)
class Memory:
    """What one pass hands to the next about a node."""

    seen: frozenset[str] = frozenset()  # the keys of its open faults, blamed or not
    blamed: tuple[Fault, ...] = ()
    told: frozenset[tuple[str, Reason]] = frozenset()  # the Events already left, by key


@dataclass(frozen=True)
class Write:
    """A new record for a node. Its label, and a new cordon, follow from the record."""

    record: Record
    notice: Notice | None  # for once it is written


@dataclass(frozen=True)
class Decision:
    memory: Memory
    notices: tuple[Notice, ...]
    write: Write | None


def fault_of(node: Node, memory: Memory, settings: CordonSettings) -> str | None:
    """The evidence of a hardware fault that no person has waved through."""
    if not settings.covers(node.labels):
        return None
    if node.record is None:
        ours = node.unschedulable and CORDONED_LABEL in node.labels
        return f"Trimtab cordoned it; see its {RECORD_ANNOTATION} annotation." if ours else None
    if node.unschedulable and node.record.cordon:
        return node.record.cordon.evidence
    return next((f.evidence for f in memory.blamed if f.key not in node.record.handled), None)


def gpu_faults(node: Node, memory: Memory, settings: CordonSettings) -> dict[str, str] | None:
    """The evidence against each GPU that is not repaired, by UUID.

    None if there is neither a fault nor a cordon, or if either is about more than single GPUs.
    """
    if node.record is None or not fault_of(node, memory, settings):
        return None
    if node.unschedulable:
        faults = node.record.cordon.faults if node.record.cordon else None
    else:
        faults = {f.key: f.evidence for f in memory.blamed if f.key not in node.record.handled}
    if faults is None or not all(map(gpu_of, faults)):
        return None
    return {gpu: evidence for key, evidence in faults.items() if (gpu := gpu_of(key))}


def decide(
    nodes: Collection[Node],
    readings: Mapping[str, Reading],
    jobs: Iterable[frozenset[str]],
    memories: Mapping[str, Memory],
    settings: CordonSettings,
    now: float,
) -> dict[str, Decision]:
    """One Decision for each node. `jobs` holds the nodes of each running job."""
    shared = _shared_symptoms(readings, jobs)
    limit = settings.limit(sum(settings.covers(node.labels) for node in nodes))
    spent = {node.name for node in nodes if node.spends_budget}
    decisions = {}
    for node in sorted(nodes, key=lambda node: node.name):
        decision = decisions[node.name] = _decide_node(
            node,
            readings.get(node.name) if settings.covers(node.labels) else None,
            shared[node.name],
            memories.get(node.name, Memory()),
            _obstacle(node, settings, has_room=len(spent) - (node.name in spent) < limit),
            now,
        )
        if settings.mode is not Mode.AUTO:
            decisions[node.name] = replace(decision, write=None)
        elif decision.write and decision.write.record.cordon:
            spent.add(node.name)
    return decisions


def _shared_symptoms(
    readings: Mapping[str, Reading], jobs: Iterable[frozenset[str]]
) -> defaultdict[str, set[str]]:
    """By node, the symptoms that it has in common with all of its job, or most of the fleet."""
    sufferers = defaultdict(set)
    for name, reading in readings.items():
        for fault in reading.faults:
            if fault.symptom:
                sufferers[fault.symptom].add(name)
    # A node that does not report is no proof that the symptom spares some of its job.
    groups = [{name for name in job if name in readings} for job in jobs]
    shared = defaultdict(set)
    for symptom, names in sufferers.items():
        fleet = [names] if len(names) > len(readings) / 2 else []
        for group in groups + fleet:
            if len(group) > 1 and group <= names:
                for name in group:
                    shared[name].add(symptom)
    return shared


def _obstacle(node: Node, settings: CordonSettings, has_room: bool) -> Reason | None:
    """What would keep the node from being cordoned, were it faulty."""
    if node.record is None:
        return Reason.UNREADABLE
    if settings.mode is not Mode.AUTO:
        return Reason.RECOMMENDED
    return None if has_room else Reason.NO_BUDGET


def _decide_node(
    node: Node,
    reading: Reading | None,
    shared: set[str],
    memory: Memory,
    obstacle: Reason | None,
    now: float,
) -> Decision:
    if reading is None:
        return Decision(memory, (), _rewrite(node, Reading(), memory, None))

    handled = node.record.handled if node.record else []
    faults = [fault for fault in reading.faults if fault.key not in handled]
    # An excuse lasts, since the job may end and the other nodes' faults may age first.
    excused = [f for f in faults if f.symptom in shared or (f.key, Reason.SHARED) in memory.told]
    # Exporters are not scraped together, so a symptom waits one pass for others to show it too.
    blamed = [f for f in faults if f not in excused and (not f.symptom or f.key in memory.seen)]

    cordon = None
    spared = [(fault, Reason.SHARED) for fault in excused]
    if blamed and not node.unschedulable:
        if obstacle:
            spared += [(fault, obstacle) for fault in blamed]
        else:
            cordon = Cordon(since=moment(now), evidence=blamed[0].evidence, faults={})

    told = {(key, reason) for key, reason in memory.told if not reading.is_over(key)}
    notices = tuple(
        Notice(reason, f"{fault.evidence} {_WHY_NOT[reason]}")
        for fault, reason in spared
        if (fault.key, reason) not in told
    )
    memory = Memory(
        seen=frozenset(fault.key for fault in faults),
        blamed=tuple(blamed),
        told=frozenset(told | {(fault.key, reason) for fault, reason in spared}),
    )
    return Decision(memory, notices, _rewrite(node, reading, memory, cordon))


def _rewrite(node: Node, reading: Reading, memory: Memory, new: Cordon | None) -> Write | None:
    """Bring the record up to date: a new cordon, a person's uncordon, events begun and ended."""
    if node.record is None:
        return None
    old = node.record.cordon
    cordon = old if node.unschedulable else new
    handled = {key for key in node.record.handled if not reading.is_over(key)}
    handled |= {key for key, reason in memory.told if reason is Reason.SHARED}
    if cordon and cordon.faults is not None:
        faults = {key: text for key, text in cordon.faults.items() if not reading.is_over(key)}
        faults |= {each.key: each.evidence for each in reading.faults if each.key not in handled}
        cordon = cordon.model_copy(update={"faults": faults})
    if cordon:
        # Whoever lifts this cordon waves through all that showed while it stood.
        handled |= {fault.key for fault in reading.faults}
    record = Record(version=1, cordon=cordon, handled=sorted(handled))
    if new:
        return Write(record, Notice(Reason.CORDONED, new.evidence))
    if old and not cordon:
        return Write(record, Notice(Reason.RELEASED, f"Uncordoned by hand after: {old.evidence}"))
    up_to_date = record == node.record and (CORDONED_LABEL in node.labels) == bool(cordon)
    return None if up_to_date else Write(record, None)

from dataclasses import replace

import pytest
from pydantic import ValidationError

from trimtab_operator.policy.quarantine import (
    CORDONED_LABEL,
    CordonSettings,
    Memory,
    Node,
    Reason,
    Record,
    decide,
    fault_of,
    gpu_faults,
    parse_record,
)
from trimtab_operator.policy.signals import Fault, Reading

HEALTHY = Reading(sources=frozenset({"G/ecc", "G/xid"}))
STALE_XID = replace(HEALTHY, stale=frozenset({"G/xid=79"}))


def ecc(count=1):
    return replace(HEALTHY, faults=(Fault(f"G/ecc={count}", f"ECC {count}"),))


def xid(code=79):
    return replace(HEALTHY, faults=(Fault(f"G/xid={code}", f"XID {code}", f"XID {code}"),))


class World:
    """Nodes on which every decision is carried out."""

    def __init__(self, names="abcdef", **settings):
        self.settings = CordonSettings(**{"budget": "100%"} | settings)
        self.nodes = {name: Node(name, {}, False, Record(version=1)) for name in names}
        self.jobs, self.memories, self.events, self.writes = [], {}, [], 0

    def set(self, name, **changes):
        self.nodes[name] = replace(self.nodes[name], **changes)

    def see(self, passes=3, **readings):
        """Nodes that are not named are healthy; None means no data."""
        readings = {name: r for name in self.nodes if (r := readings.get(name, HEALTHY))}
        for _ in range(passes):
            nodes = list(self.nodes.values())
            decisions = decide(nodes, readings, self.jobs, self.memories, self.settings, 0)
            for name, decision in decisions.items():
                self.memories[name] = decision.memory
                self.events += [(name, notice.reason) for notice in decision.notices]
                if decision.write:
                    self._write(self.nodes[name], decision.write)

    def _write(self, node, write):
        self.writes += 1
        labels = {key: value for key, value in node.labels.items() if key != CORDONED_LABEL}
        self.set(node.name, record=write.record, labels=labels)
        if write.record.cordon:
            self.set(node.name, unschedulable=True, labels=labels | {CORDONED_LABEL: "true"})
        if write.notice:
            self.events.append((node.name, write.notice.reason))

    def restart(self):
        self.memories = {}

    def fault(self, name):
        return fault_of(self.nodes[name], self.memories.get(name, Memory()), self.settings)

    def gpus(self, name):
        return gpu_faults(self.nodes[name], self.memories.get(name, Memory()), self.settings)

    @property
    def cordoned(self):
        return "".join(name for name, node in self.nodes.items() if node.unschedulable)


def waved_through(reading):
    world = World()
    world.see(a=reading)
    assert world.cordoned == "a"
    world.set("a", unschedulable=False)
    return world


def test_an_ecc_error_cordons_in_one_pass_and_one_write():
    world = World()
    world.see(passes=1, a=ecc())
    assert (world.cordoned, world.fault("a"), world.fault("b")) == ("a", "ECC 1", None)
    world.see(a=ecc())
    assert (world.writes, world.events) == (1, [("a", Reason.CORDONED)])


@pytest.mark.parametrize("later", [STALE_XID, HEALTHY, None])
def test_a_cordon_and_its_fault_outlast_the_signal_and_the_operator(later):
    world = World()
    world.see(passes=2, a=xid())
    world.restart()
    assert world.fault("a") == "XID 79"
    world.see(a=later)
    assert (world.cordoned, world.fault("a")) == ("a", "XID 79")


@pytest.mark.parametrize(
    ("budget", "nodes", "limit"),
    [("10%", 4, 1), ("10%", 29, 2), ("0%", 50, 0), ("100%", 7, 7), (0, 5, 0), (3, 2, 3)],
)
def test_the_limit(budget, nodes, limit):
    assert CordonSettings(budget=budget).limit(nodes) == limit


@pytest.mark.parametrize("budget", [-1, 1.5, True, "ten", "101%", "10"])
def test_a_wrong_budget_is_refused(budget):
    with pytest.raises(ValidationError):
        CordonSettings(budget=budget)


def test_the_budget_holds_across_a_restart_until_a_person_frees_it():
    world = World(budget=1)
    world.see(b=ecc(), c=ecc())
    assert world.events == [("b", Reason.CORDONED), ("c", Reason.NO_BUDGET)]
    assert (world.writes, world.fault("c")) == (1, "ECC 1")
    world.restart()
    world.see(a=ecc(), b=ecc())
    assert world.cordoned == "b"
    world.set("b", unschedulable=False)
    world.see(a=ecc(), b=ecc())
    assert world.cordoned == "a"


def test_only_nodes_in_scope_are_counted_or_cordoned():
    world = World(budget="50%", node_selector={"pool": "gpu"})
    for name in "bc":
        world.set(name, labels={"pool": "gpu"})
    world.see(a=ecc(), b=ecc(), c=ecc())
    assert (world.cordoned, world.fault("a")) == ("b", None)


def test_missing_data_keeps_a_fault_but_does_not_act_on_it():
    world = World(budget=0)
    world.see(a=ecc())
    world.settings = CordonSettings(budget=1)
    world.see(a=None)
    assert (world.cordoned, world.fault("a")) == ("", "ECC 1")


def test_recommend_tells_once_for_each_event_and_writes_nothing():
    world = World(mode="Recommend")
    for reading in (ecc(), None, Reading(), ecc(), ecc(2)):
        world.see(a=reading)
    assert world.events == [("a", Reason.RECOMMENDED)] * 2
    assert (world.writes, world.fault("a")) == (0, "ECC 2")


def test_disabled_does_nothing():
    world = World(mode="Disabled")
    world.see(a=ecc())
    assert (world.writes, world.events, world.fault("a")) == (0, [], None)


def test_a_persons_cordon_is_not_claimed_and_spends_no_budget():
    world = World(budget=1)
    world.set("a", unschedulable=True)
    world.see(a=ecc(), b=ecc())
    assert (world.cordoned, world.writes, world.fault("a")) == ("ab", 1, "ECC 1")
    assert world.nodes["a"].record.cordon is None


@pytest.mark.parametrize("reading", [ecc(), xid()])
def test_an_uncordon_is_respected_through_gaps_and_restarts(reading):
    world = waved_through(reading)
    assert world.fault("a") is None
    for gap in (None, Reading()):
        world.see(a=gap)
        world.restart()
        world.see(a=reading)
    assert (world.cordoned, world.fault("a"), world.nodes["a"].labels) == ("", None, {})
    assert world.events == [("a", Reason.CORDONED), ("a", Reason.RELEASED)]


def test_an_uncordon_covers_all_that_showed_during_the_cordon():
    world = World()
    world.see(a=ecc())
    world.see(a=ecc(2))
    world.set("a", unschedulable=False)
    world.see(a=ecc(2))
    assert world.cordoned == ""


@pytest.mark.parametrize("story", [[ecc(2)], [HEALTHY, ecc()], [xid()]])
def test_a_new_event_cordons_again(story):
    world = waved_through(ecc())
    for reading in story:
        world.see(a=reading)
    assert world.cordoned == "a"


@pytest.mark.parametrize("annotation", ["", "{", "[]", "{}", '{"version": 2}'])
def test_an_unreadable_record_is_left_alone_and_may_be_a_cordon(annotation):
    world = World(budget=1)
    record = parse_record(annotation)
    world.set("a", record=record, unschedulable=True, labels={CORDONED_LABEL: "true"})
    world.set("b", record=record)
    world.see(b=ecc(), c=ecc())
    assert (world.writes, world.fault("b")) == (0, None)
    assert world.fault("a")
    assert world.events == [("b", Reason.UNREADABLE), ("c", Reason.NO_BUDGET)]


@pytest.mark.parametrize(
    ("job", "readings", "cordoned"),
    [
        ("ab", {"a": xid(), "b": xid()}, ""),
        ("abc", {"a": xid(), "b": xid(), "c": None}, ""),
        ("", dict.fromkeys("abcd", xid()), ""),
        ("", dict.fromkeys("abc", xid()), "abc"),
        ("ab", dict.fromkeys("abc", xid()), "c"),
        ("abc", {"a": xid(), "b": xid()}, "ab"),
        ("ab", {"a": xid(), "b": xid(48)}, "ab"),
        ("ab", {"a": ecc(), "b": ecc()}, "ab"),
        ("a", {"a": xid()} | dict.fromkeys("bcdef"), "a"),
    ],
)
def test_an_xid_across_a_job_or_the_fleet_blames_no_node(job, readings, cordoned):
    world = World()
    world.jobs = [frozenset(job)]
    world.see(**readings)
    assert world.cordoned == cordoned
    assert "".join(name for name in world.nodes if world.fault(name)) == cordoned


@pytest.mark.parametrize("mode", ["Auto", "Recommend"])
def test_a_shared_xid_blames_neither_its_first_node_nor_its_last(mode):
    world = World(mode=mode)
    world.jobs = [frozenset("ab")]
    world.see(passes=1, a=xid())
    world.see(a=xid(), b=xid())
    world.jobs = []
    if mode == "Auto":
        world.restart()
    world.see(a=STALE_XID, b=xid())
    assert (world.cordoned, world.fault("b")) == ("", None)
    assert world.events == [("a", Reason.SHARED), ("b", Reason.SHARED)]


def ecc_on(*gpus):
    faults = tuple(Fault(f"{gpu}/ecc=1", f"ECC on {gpu}") for gpu in gpus)
    return Reading(faults, sources=frozenset({"GPU-1/ecc", "GPU-2/ecc"}))


def test_each_gpu_is_marked_until_it_is_seen_repaired():
    world = World()
    world.see(a=ecc_on("GPU-1"))
    world.see(a=ecc_on("GPU-1", "GPU-2"))
    world.restart()
    world.see(a=None)
    assert world.gpus("a") == {"GPU-1": "ECC on GPU-1", "GPU-2": "ECC on GPU-2"}
    world.see(a=ecc_on("GPU-2"))
    assert (list(world.gpus("a")), world.cordoned) == (["GPU-2"], "a")


def test_a_gpu_is_marked_without_a_cordon_but_not_once_it_is_waved_through():
    world = World(budget=1)
    world.see(a=ecc_on("GPU-1"), b=ecc_on("GPU-1"))
    assert (list(world.gpus("b")), world.cordoned) == (["GPU-1"], "a")
    world.set("a", unschedulable=False)
    world.see(a=ecc_on("GPU-1"))
    assert world.gpus("a") is None


def test_a_persons_cordon_and_a_gpu_with_no_uuid_concern_the_whole_node():
    world = World()
    world.set("a", unschedulable=True)
    world.see(a=ecc_on("GPU-1"), b=ecc_on("GPU-1", "GPU 3"))
    assert [(bool(world.fault(name)), world.gpus(name)) for name in "ab"] == [(True, None)] * 2

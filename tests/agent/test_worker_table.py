"""The agent's table of Elastic workers, on a clock that the test moves, with no process."""

import dataclasses
from types import SimpleNamespace

import pytest

from trimtab.agent import worker_table
from trimtab.agent.worker_table import WorkerTable
from trimtab.pod.ipc import Heartbeat
from trimtab.protocol import (
    BrokenGroup,
    Cause,
    Failure,
    Group,
    Knobs,
    Pace,
    Plan,
    Report,
    Stage,
    WorkerReport,
)
from trimtab.protocol.capabilities import ELASTIC_LOOP

GROUPED = Plan(2, ("pod",), group=Group(1, 2, 1), knobs=Knobs(start_timeout=100))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(worker_table, "time", clock)
    monkeypatch.setattr(worker_table.processes, "send_signal", lambda *_: False)
    monkeypatch.setattr(worker_table.processes, "is_stopped", lambda _: False)
    return clock


def table_of_two(plan):
    table = WorkerTable(plan, "pod")
    for local in range(2):
        table.fill_slot(local, pid=100 + local, rank=local, born=plan.number)
    return table


def heartbeat(table, local, step=None, broken=None, **fields):
    worker = WorkerReport(**{"stage": Stage.MEMBER, "born": 2, "group": 3} | fields)
    sent = Heartbeat(
        local, ELASTIC_LOOP, worker, timeout_seconds=1e6, step=step, broken_group=broken
    )
    table.record_heartbeat(sent, lambda _: None)


def test_a_new_worker_that_never_reaches_join_is_started_again(clock):
    table = table_of_two(GROUPED)
    heartbeat(table, 0)
    clock.now += 99
    assert (table.check_slots(), table.amend(Report()).failure) == ((), None)
    clock.now += 2
    table.check_slots()
    clock.now += 2
    assert table.check_slots() == (1,)
    report = table.amend(Report())
    assert [each.crashes for each in report.workers] == [0, 1]
    assert "did not reach trimtab.join" in report.failure.summary


def test_the_wait_for_the_first_group_is_timed_from_the_first_arrival(clock):
    table = table_of_two(Plan(1, ("pod",)))
    clock.now += 50
    heartbeat(table, 0, stage=Stage.STANDBY)
    clock.now += 7
    assert table.amend(Report()).joined_seconds == 7
    table.follow(GROUPED)
    assert table.amend(Report()).joined_seconds == 0


def test_steps_are_timed_within_a_group_only(clock):
    table = table_of_two(GROUPED)
    seen = []
    for step, (seconds, group) in enumerate([(5, 3), (2, 3), (1, 3), (60, 4)]):
        clock.now += seconds
        heartbeat(table, 0, step, group=group)
        seen.append(table.amend(Report()).step_seconds)
    assert seen == [None, 2, 2, 2]


def test_a_worker_that_stands_by_hides_no_hang(clock):
    table = table_of_two(GROUPED)
    heartbeat(table, 0, step=1, pace=Pace.LATE)
    heartbeat(table, 1, stage=Stage.STANDBY)
    clock.now += 30
    assert table.amend(Report()).quiet_seconds == 30


def test_why_the_current_group_broke_is_reported_in_one_line_that_keeps_nccls_cause(clock):
    table = table_of_two(GROUPED)
    heartbeat(table, 0, broken=BrokenGroup(1, "of an earlier group"))
    assert table.amend(Report()).broken_group is None
    heartbeat(table, 0, broken=BrokenGroup(2, "NCCL error " * 99 + "\nLast error:\nno interface"))
    cause = table.amend(Report()).broken_group.cause
    assert len(cause) == 300 and cause.endswith("NCCL error Last error: no interface")
    heartbeat(table, 1, broken=(redone := BrokenGroup(2, "out of memory", deliberate=True)))
    assert table.amend(Report()).broken_group == redone
    table.follow(dataclasses.replace(GROUPED, number=3))
    assert table.amend(Report()).broken_group is None


def test_a_slot_keeps_its_gpu_and_its_crashes_until_a_worker_has_lasted(clock):
    table = table_of_two(GROUPED)
    heartbeat(table, 1, gpu="GPU-1")
    table.empty_slot(101, Failure(Cause.DEVICE, "ECC"))
    table.fill_slot(1, pid=102, rank=1, born=2)
    assert table.amend(Report()).workers[1] == WorkerReport(born=2, crashes=1, gpu="GPU-1")
    for seconds, crashes in [(200, 1), (200, 0)]:
        clock.now += seconds
        heartbeat(table, 1)
        assert table.amend(Report()).workers[1].crashes == crashes


def test_a_lost_worker_is_started_again_once_the_others_have_had_time_to_regroup(clock):
    table = table_of_two(GROUPED)
    heartbeat(table, 1)
    table.empty_slot(101, Failure(Cause.SIGNAL, "killed by SIGKILL"))
    assert table.check_slots() == ()
    clock.now += 0.3
    assert table.check_slots() == (1,)

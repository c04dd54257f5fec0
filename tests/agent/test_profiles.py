"""A pod's report has one Profile for all its workers."""

import dataclasses

from trimtab.agent import profiles
from trimtab.agent.worker_table import WorkerTable
from trimtab.pod.ipc import Heartbeat
from trimtab.protocol import (
    MAX_REPORT_BYTES,
    MAX_WORKERS,
    TIMED_SPANS,
    Cause,
    Failure,
    Group,
    Plan,
    Report,
    Stage,
    Timing,
    WorkerReport,
    decode,
    encode,
)
from trimtab.protocol.capabilities import ELASTIC_LOOP
from trimtab.protocol.tuning import MAX_SPANS, Loading, Profile, Settings, StepBreakdown


def table_of(count, plan):
    table = WorkerTable(plan, "pod")
    for local in range(count):
        table.fill_slot(local, pid=100 + local, rank=local, born=plan.number)
    return table


def heartbeat(table, local, profile, group=2, timing=None):
    worker = WorkerReport(Stage.MEMBER, born=2, group=group)
    table.record_heartbeat(
        Heartbeat(local, ELASTIC_LOOP, worker, 1e6, timing=timing, profile=profile), id
    )
    return table.amend(Report())


def test_it_has_the_highest_costs_the_lowest_limits_and_the_sum_of_the_work():
    one = Profile(
        Settings(3, 2, 2, 8, False, 25), 5, (1.0,) * 5, (StepBreakdown(data=1),), tokens=10
    )
    one = dataclasses.replace(one, loading=Loading(1, 0.5, 2, 9, 50, "a"), largest_micro_batch=30)
    two = Profile(
        Settings(3, 2, 2, 4, None, 25), 4, (2.0,) * 4, (StepBreakdown(copy=1),), tokens=12
    )
    two = dataclasses.replace(
        two, loading=Loading(2, 0.2, 2, 7, 60, "", "b", True), largest_micro_batch=7
    )
    two = dataclasses.replace(two, too_large=8)
    assert profiles.merge({2: two, 0: one}) == dataclasses.replace(
        two,
        splits=(StepBreakdown(data=1), StepBreakdown(), StepBreakdown(copy=1)),
        loading=Loading(2, 0.5, 2, 7, 50, "a", "b", True),
        tokens=22,
    )


def test_samples_are_independent_only_if_all_workers_say_so():
    free = Profile(Settings(), spans=1, independent_samples=True)
    bound = Profile(Settings(), spans=2, micro_batches=8, unweighted=True)
    assert profiles.merge({0: free, 1: free}) == free
    assert profiles.merge({0: free, 1: bound}) == dataclasses.replace(bound, spans=1)


def test_all_training_workers_must_have_one_of_this_group_and_one_revision():
    table = table_of(3, Plan(2, ("pod",), group=Group(1, 3, 1, absent=(2,))))
    assert heartbeat(table, 0, Profile(Settings(1))).profile is None
    assert heartbeat(table, 1, Profile(Settings(0))).profile is None
    assert heartbeat(table, 1, Profile(Settings(1)), group=1).profile is None
    assert heartbeat(table, 1, Profile(Settings(1))).profile == Profile(Settings(1))


def test_the_mark_changes_only_with_news_for_a_trial():
    table, first = table_of(1, Plan(2, ("pod",))), Settings(1)
    history = [Profile(first, spans) for spans in range(50)]
    history += [Profile(Settings(2)), None, Profile(Settings(2)), Profile(Settings(2), too_large=4)]
    reports = [Report(), *(heartbeat(table, 0, each) for each in history)]
    news = [
        i for i in range(len(history)) if reports[i].profile_mark != reports[i + 1].profile_mark
    ]
    assert news == [0, 4, 8, 12, 16, 24, 32, 50, 53]


def test_the_largest_pods_report_fits_with_a_failure():
    table = table_of(MAX_WORKERS, Plan(2, ("pod",), group=Group(1, MAX_WORKERS, 1)))
    long = 0.0001234
    profile = Profile(
        Settings(), 99, (long,) * MAX_SPANS, (StepBreakdown(*[long] * 7),), flops=1e18
    )
    timing = Timing((0.000123,) * TIMED_SPANS, 128, 0.123, 1e9)
    for local in range(MAX_WORKERS):
        worker = WorkerReport(Stage.MEMBER, born=2, group=2, store_port=54321, gpu="G" * 40)
        table.record_heartbeat(
            Heartbeat(local, ELASTIC_LOOP, worker, 1e6, timing=timing, profile=profile), id
        )
    line = encode(table.amend(Report(failure=Failure(Cause.ERROR, "x" * 200, "x" * 4000))))
    assert len(line) < MAX_REPORT_BYTES and decode(line, Report).profile.spans == 99

"""The arithmetic behind the goodput benchmark's figures, and its simulated storage."""

import builtins
import copy
import io
import os
import types
from collections import Counter
from xml.etree import ElementTree

import pytest

from benchmarks import goodput
from benchmarks.goodput import plot, schedule
from benchmarks.goodput.progress import Progress
from benchmarks.goodput.reference import Reference
from benchmarks.workloads.goodput import storage
from benchmarks.workloads.goodput.task import Task


def progress(*commits):
    """Each is a time and a step, and two ranks report it. Steps are paced to a second."""
    events = [
        {"event": "commit", "time": time, "steps": steps, "rank": rank}
        for time, steps in commits
        for rank in (0, 1)
    ]
    return Progress(events, step_seconds=1)


def losing(*seconds):
    """A run of one round, which loses so much to each fault."""
    faults = list(zip(schedule.draw(1), seconds, strict=True))
    return progress(
        *((n + sum(lost for fault, lost in faults if fault.steps < n), n) for n in range(1, 19))
    )


def test_to_take_a_step_again_gains_nothing():
    run = progress((1, 1), (2, 2), (3, 3), (7, 2), (8, 3), (9, 4), (10.5, 5))
    assert [run.lost(1, step) for step in range(2, 6)] == [0, 0, 5, 5.5]
    assert [run.repeated(*span) for span in ((1, 3), (3, 4), (4, 5))] == [0, 2, 0]


def test_a_schedule_is_even():
    faults = schedule.draw(4)
    assert set(Counter(fault.rank for fault in faults).values()) == {3}
    for kind in schedule.KINDS:
        own = [fault for fault in faults if fault.kind == kind]
        assert sorted(fault.moment for fault in own) == [0.125, 0.375, 0.625, 0.875]
        assert Counter(fault.steps % 2 for fault in own) == {0: 2, 1: 2}


def test_the_comparison_leaves_hangs_out_of_the_time_lost_and_fails_behind_a_peer():
    runs = {
        "Trimtab, slowed storage": losing(1, 3, 11),
        "torchrun, slowed storage": losing(7, 9, 14),
        "torchft": losing(1, 2, 2),
    }
    figures = list(goodput.compare(runs, schedule.draw(1)))
    assert [each.value for each in figures] == pytest.approx([1 / 4, 45 / 30, 20 / 30])
    assert [each.missed for each in figures] == [False, False, True]


def test_weights_that_are_a_step_behind_or_not_a_number_do_not_match():
    reference = Reference(Task(steps=2, width=8))
    right, behind = copy.deepcopy(reference._after), Reference(Task(steps=1, width=8))._after
    assert reference.error(1, 2, {name: each.chunk(2)[1] for name, each in right.items()}) == 0
    assert reference.error(0, 1, behind) == pytest.approx(1)
    right["head.weight"][0, 0] = float("nan")
    assert reference.error(0, 1, right) == float("inf")


def test_reads_and_writes_share_the_storage_and_other_files_do_not(tmp_path, monkeypatch):
    waits, folder = [], tmp_path / "slow"
    folder.mkdir()
    clock = types.SimpleNamespace(monotonic=lambda: 100.0, sleep=waits.append)
    monkeypatch.setattr(storage, "time", clock)
    for module, name in ((io, "open"), (builtins, "open"), (os, "fsync")):
        monkeypatch.setattr(module, name, getattr(module, name))  # to be put back
    storage.limit(folder, bytes_per_second=50_000)
    (tmp_path / "slower").write_bytes(bytes(100_000))
    (folder / "file").write_bytes(b"x" * 100_000)
    assert max(waits) == 2
    with open(folder / "file", "rb") as file:
        assert file.read() == b"x" * 100_000
    assert (max(waits), storage.bytes_moved(folder)) == (pytest.approx(4), 200_000)


def test_the_plot_labels_each_line_with_its_loss():
    image = plot.draw(schedule.draw(1), {"Trimtab, a & b": losing(1, 3, 11)})
    assert "15.0 s Trimtab, a & b" in ElementTree.fromstring(image).itertext()

"""A short soak, and proof that each of its checks can fail. `make chaos` runs the long one."""

import dataclasses
import subprocess
import types

import pytest
import torch

from tests.chaos import checks, machine, schedule, training
from tests.chaos.machine import FILL_DISK, KILL_WORKER, STOP_WORKER, Machine
from tests.chaos.soak import Record, Soak
from trimtab import protocol

SEED, COMMAND = 5, ".venv/bin/pytest tests/chaos"
QUICK = KILL_WORKER, STOP_WORKER, FILL_DISK  # none of them has torch imported again


@pytest.mark.slow
def test_a_short_soak(tmp_path):
    trial, record = schedule.draw(SEED, 0, QUICK, rounds=3), Record()
    with record.job(SEED, 0, trial, COMMAND), Machine(tmp_path, trial) as arena:
        Soak(trial, arena, record).run()
    assert record.kinds.total() >= 3


def test_a_seed_draws_the_same_faults_again_and_every_kind_in_time():
    def draw(seed):
        return [schedule.draw(seed, number, machine.KINDS, 6) for number in range(16)]

    assert draw(1) == draw(1) != draw(2)
    faults = [fault for trial in draw(1) for faults in trial.rounds for fault in faults]
    assert {fault.kind for fault in faults} == set(machine.KINDS)


def test_a_last_step_that_is_left_out_shows_in_the_weights():
    (expected, _), (short, _) = training.alone(9), training.alone(8)
    assert checks.check_weights(expected, expected) == 0
    poisoned = expected | {"rare.bias": expected["rare.bias"] * torch.nan}
    for wrong in (short, poisoned):
        with pytest.raises(AssertionError, match="wrong weights"):
            checks.check_weights(wrong, expected)


@pytest.mark.parametrize(
    ("trail", "complaint"),
    [
        ([(0, 1), (1, 2)], r"step 1 of Plan 2 lost \[3\] and repeated \[\]"),
        ([(0, 1), (1, 3)], r"step 1 of Plan 3 lost \[\] and repeated \[3\]"),
        ([(0, 1), (0, 1), (1, 1)], r"survive are \[0, 0, 1\]"),
        ([(1, 1)], r"survive are \[1\]"),
    ],
)
def test_only_the_samples_of_surviving_steps_count(trail, complaint):
    shares = {(0, 1): [[0], [1]], (1, 1): [[2], [3]], (1, 2): [[2]], (1, 3): [[2, 3], [3]]}
    entries = [
        {"step": step, "plan": plan, "rank": rank, "samples": samples}
        for (step, plan), ranks in shares.items()
        for rank, samples in enumerate(ranks)
    ]
    checks.check_samples([(0, 1), (1, 1)], entries, [[0, 1], [2, 3]])
    with pytest.raises(AssertionError, match=complaint):
        checks.check_samples(trail, entries, [[0, 1], [2, 3]])


def test_a_stuck_job_and_a_stray_process_show_with_the_way_to_repeat_them(tmp_path):
    spec = {"nodes": 1, "processesPerNode": 1, "warmRestart": False}
    idle = types.SimpleNamespace(
        command=["python", "-c", "import time; time.sleep(600)"], spec=spec
    )
    trial, record = dataclasses.replace(schedule.draw(7, 3, QUICK, 1), spec=spec), Record()
    with Machine(tmp_path, idle) as arena:
        with (
            pytest.raises(AssertionError, match="stuck") as failure,
            record.job(7, 3, trial, "again"),
        ):
            Soak(trial, arena, record, patience=0.5).run()
        assert "seed 7, job 3" in (note := failure.value.__notes__[0]) and note.endswith("again")

        environment = arena.agent(0).environ() | {protocol.POD_VARIABLE: "given-up"}
        arena.wait_for(lambda: not arena.leaks(ended=False), "no leak")
        stray = subprocess.Popen(["sleep", "600"], env=environment)  # the arena's end ends it
        arena.wait_for(lambda: "sleep of given-up, sleeping" in arena.leaks(ended=False), "a leak")
        assert "trimtab run" in arena.leaks(ended=True)
    stray.wait()

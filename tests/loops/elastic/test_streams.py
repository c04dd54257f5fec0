"""`join` on streams gives one plain process's weights, through faults, resumes and resizes."""

import os

import pytest
import torch

import trimtab
from tests.data.streams import write_corpus
from tests.loops import streams
from tests.loops.elastic import train_streams
from tests.loops.elastic.jobs import PATIENT, Job, sizes, widths
from tests.loops.elastic.scenario import Fault, Scenario, journal
from tests.loops.elastic.train_streams import BATCH, MICRO_BATCH
from tests.ranks import launch
from trimtab.checkpoint.manifest import read_manifest
from trimtab.loops.elastic.streams import deal
from trimtab_operator.api.status import Phase


def assert_trained(folder, name, count, steps=None):
    expected, steps = streams.plain(streams.source(name, folder), count, BATCH, MICRO_BATCH, steps)
    streams.assert_same(torch.load(folder / "weights.pt"), expected)
    assert max(each["step"] for each in journal(folder, "commit")) == steps - 1
    return steps


def disturb(folder, scenario, *arguments, **spec):
    command = "python", "-m", train_streams.__name__, *arguments
    with Job(write_corpus(folder), scenario, command, remediation=PATIENT, **spec) as job:
        status = job.wait()
    assert (status.phase, status.restarts) == (Phase.SUCCEEDED, 0)
    assert len(job.journal("fault")) == len(scenario.faults)
    return job


@pytest.mark.slow
def test_survivors_take_over_streams_without_a_disk_until_one_ends(tmp_path):
    faults = Fault("forward", 2, 0), Fault("tally", 9, 1, "miss"), Fault("vote", 12, 2)
    job = disturb(
        tmp_path, Scenario(1000, faults, short_until=5), "DrawingPacker", "1", processesPerNode=3
    )
    steps = assert_trained(tmp_path, "DrawingPacker", 3)
    assert set(sizes(job)) == {2, 3} and "cannot resume" not in job.output
    assert f"loop ends after {steps} steps. The other streams' remaining samples" in job.output


@pytest.mark.slow
def test_a_replica_shares_its_stream_and_a_fault_in_the_last_step_loses_nothing(tmp_path):
    source = streams.source("packing", write_corpus(tmp_path))
    last = streams.plain(source, 2, BATCH, MICRO_BATCH)[1] - 1
    faults = Fault("forward", 3, 1), Fault("tally", last, 3)
    spec = {"processesPerNode": 4, "tensorParallel": {"size": 2, "minSize": 1}}
    job = disturb(tmp_path, Scenario(1000, faults), "packing", **spec)
    assert_trained(tmp_path, "packing", 2)
    assert widths(job)[0] == "2+2"


def _train(folder, name):
    os.chdir(folder)
    train_streams.main(name, checkpoint_path="saved")


@pytest.mark.slow
def test_checkpoints_keep_the_streams_at_any_size_and_the_end_is_saved(tmp_path):
    write_corpus(tmp_path)
    for world, total in (2, 7), (1, 11), (3, 1000), (2, 1000):
        Scenario(total).write(tmp_path)
        assert launch(world, _train, tmp_path, "Packer", process_group=False) == [0] * world
        steps = assert_trained(tmp_path, "Packer", 2, total)
        newest = read_manifest(max(tmp_path.glob("saved/step-*")))
        assert (newest.step, newest.ending) == (steps, "total")
    assert not journal(tmp_path, "retry")


@pytest.mark.parametrize(
    ("count", "degrees", "held", "expected"),
    [
        (3, [1, 1, 1], [[], [], []], [[0], [1], [2]]),
        (4, [1, 1, 1], [[1], [2], [3]], [[0, 1], [2], [3]]),
        (4, [1, 1, 1], [[], [0, 1], [2, 3]], [[3], [0, 1], [2]]),
        (2, [1, 1, 1], [[], [1], [0]], [[], [1], [0]]),
        (3, [1, 2], [[0], [0]], [[0], [1, 2]]),
    ],
)
def test_streams_stay_where_even_shares_allow(count, degrees, held, expected):
    assert deal(count, degrees, held) == expected


def test_an_iterable_that_cannot_move_is_refused():
    model = streams.build()
    with pytest.raises(TypeError, match="lambda index, count: stream"):
        trimtab.join(model, streams.optimizer_of(model), iter(range(9)), global_batch_size=2)

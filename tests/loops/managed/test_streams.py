"""`manage` on streams gives one plain process's weights, through kills, resumes and resizes."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trimtab
from tests.data.streams import Packer, write_corpus
from tests.data.test_streams import needs
from tests.local.runs import Run
from tests.loops import streams
from tests.loops.elastic.jobs import ENVIRONMENT
from tests.loops.elastic.scenario import journal
from tests.loops.managed import layouts, train_streams
from tests.ranks import launch, rank
from trimtab.checkpoint.manifest import read_manifest
from trimtab.errors import Fatal
from trimtab.protocol.capabilities import Level
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow

BATCH, MICRO_BATCH = 121, 20  # The first of three streams has one more micro-batch.
SHARDS = torch.__version__ >= "2.6"


def first_stream_only(batch):
    """A weight that is 0 for the first stream's first micro-batch, and for all other streams."""
    return len(batch) if 0 < batch[0, 0] < 1900 else 0


def train(folder, dataset, total, *, weigh=None, shard=False):
    model, mesh = streams.build(), None
    if shard and dist.get_world_size() == 4:
        whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, whole["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = whole["dp"]
    ddp = nn.parallel.DistributedDataParallel
    wrapped = fsdp.fully_shard(model, mesh=mesh) if shard else ddp(model)
    optimizer = streams.optimizer_of(model)
    run = trimtab.manage(
        wrapped,
        optimizer,
        dataset,
        global_batch_size=BATCH,
        micro_batch_size=MICRO_BATCH,
        collate_fn=streams.collate,
        checkpoint_path=folder,
        data_parallel_mesh=mesh,
    )
    for step in run.steps(total):
        for batch in step.micro_batches(weigh=weigh):
            spoilt = weigh and not weigh(batch)  # as the mean over no labels is
            step.scale(streams.loss_of(wrapped, batch) * (torch.nan if spoilt else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {k: v.full_tensor() if shard else v for k, v in model.state_dict().items()}


def resume(folder, total, first):
    """Three streams, read by however many ranks there are."""
    cases = [("DrawingPacker", None), ("packing", first_stream_only)]
    for name, weigh in cases:
        source, steps = streams.source(name, folder), min(total, 8) if weigh else total
        weights = train(folder / name, source, steps, weigh=weigh, shard=SHARDS and not weigh)
        expected, steps = streams.plain(source, 3, BATCH, MICRO_BATCH, steps, weigh or len)
        streams.assert_same(weights, expected)
        newest = read_manifest(max(folder.glob(f"{name}/step-*")))
        assert (newest.step, newest.ending) == (steps, "total")
    own = Packer(folder, rank(), dist.get_world_size())
    if first:
        expected, _ = streams.plain(streams.source("Packer", folder), 3, BATCH, MICRO_BATCH, total)
        streams.assert_same(train(folder / "own", own, total), expected)
        random.seed(rank())
        train(None, iter(lambda: {"tokens": [random.random()] * 4}, None), 1)
    else:
        with pytest.raises(Fatal, match="has read 3 streams"):
            train(folder / "own", own, total)


def test_streams_move_whole_at_any_size_until_one_ends(tmp_path):
    write_corpus(tmp_path)
    for world, total in (3, 2), (2, 5), (4, 1000):
        assert launch(world, resume, tmp_path, total, world == 3) == [0] * world


def in_turn(index, count):
    """Together, the streams give each step the samples that the map-style dataset does."""
    data, share = layouts.dataset(), layouts.BATCH // count
    for first in itertools.count(index * share, layouts.BATCH):
        yield from (data[number % len(data)] for number in range(first, first + share))


def train_pipeline(folder, total):
    job = layouts.Job("pp+fsdp")
    for step in job.manage(in_turn, checkpoint_path=folder).steps(total):
        job.run_step(step)
    job.assert_weights(layouts.oracle(total)[0])
    by_rank = in_turn(rank(), dist.get_world_size())
    with pytest.raises(Fatal, match="split the data by replica, not by rank"):
        next(iter(job.manage(by_rank).steps(1)))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="schedules have no scale_grads")
def test_the_stages_of_a_pipeline_read_their_replicas_streams(tmp_path):
    for world, total in (4, 2), (2, 4):
        assert launch(world, train_pipeline, tmp_path, total) == [0] * world


@needs("datasets")
def test_a_job_on_its_own_iterables_keeps_its_size_and_resumes_from_memory(tmp_path):
    command = ["python", "-m", train_streams.__name__]
    spec = {"processesPerNode": 2, "remediation": {"snapshots": "EveryStep"}}
    with Run(write_corpus(tmp_path), command, env=ENVIRONMENT, **spec) as run:
        status = run.wait()
    assert (status.phase, status.restarts, status.level) == (Phase.SUCCEEDED, 1, Level.MANAGED)
    assert status.can.saves_on_request and not status.can.resizes
    sizes = train_streams.BATCH, train_streams.MICRO_BATCH
    expected, steps = streams.plain(streams.source("hf_shuffled", tmp_path), 2, *sizes)
    streams.assert_same(torch.load(tmp_path / "weights.pt"), expected)
    assert len(journal(tmp_path, "commit")) <= steps + 2 and "cannot resume" not in run.output
    assert f"loop ends after {steps} steps. The other streams' remaining samples" in run.output

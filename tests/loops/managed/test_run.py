"""The oracle is the same training in one plain process."""

import dataclasses
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from tests.oldest import fully_shard, needs_fsdp2
from tests.ranks import launch
from trimtab.checkpoint import markers, schedule
from trimtab.checkpoint.folder import CheckpointError, Folder
from trimtab.loops.managed.run import manage
from trimtab.protocol import Knobs, Plan

STEPS = 6


@dataclasses.dataclass(frozen=True)
class Recipe:
    batch: int = 7
    micro: int | None = None
    masked: bool = False


def dataset(masked=False):
    random = torch.Generator().manual_seed(0)
    inputs = torch.randn(23, 4, 3, generator=random, dtype=torch.float64)
    mask = torch.rand(23, 4, generator=random) > (0.4 if masked else -1)
    mask[3:7] = not masked  # in step 0, two whole ranks have nothing to learn from
    return list(zip(inputs, inputs.sum(-1).sin(), mask, strict=True))


def build(wrapper=None):
    torch.manual_seed(0)
    # Sharded, the last layer lies whole on one rank.
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    elif wrapper:
        shape = (2, 2) if wrapper == "hsdp" else (dist.get_world_size(),)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1)  # so that scale matters
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def mean_loss(model, batch):
    inputs, targets, mask = batch
    return ((model(inputs).squeeze(-1) - targets).square() * mask).sum() / mask.sum()


def update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def oracle(recipe):
    (model, optimizer, scheduler), data = build(), dataset(recipe.masked)
    for step in range(STEPS):
        samples = [data[(step * recipe.batch + i) % len(data)] for i in range(recipe.batch)]
        mean_loss(model, default_collate(samples)).backward()
        update(model, optimizer, scheduler)
    return dict(model.state_dict())


def train(folder, wrapper, recipe, first, terminate_in=None):
    model, optimizer, scheduler = build(wrapper)
    run = manage(
        model,
        optimizer,
        dataset(recipe.masked),
        global_batch_size=recipe.batch,
        micro_batch_size=recipe.micro,
        state={"lr": scheduler},
        shuffle=False,
        checkpoint_path=folder,
    )
    numbers, weigh = [], (lambda batch: batch[2].sum()) if recipe.masked else None
    for step in run.steps(STEPS):
        for batch in step.micro_batches(weigh=weigh):
            step.scale(mean_loss(model, batch)).backward()
            if step.number == terminate_in and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
        update(model, optimizer, scheduler)
        numbers.append(step.number)
    assert numbers == list(range(first, STEPS))
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(dict(weights), oracle(recipe), rtol=0, atol=1e-9)


def saved_steps(folder):
    return sorted(Folder.parse(path.parent).step for path in folder.glob("*/manifest.json"))


@pytest.mark.parametrize(
    ("before", "world", "after", "recipe"),
    [
        ("ddp", 3, "ddp", Recipe(micro=2, masked=True)),
        pytest.param("fsdp", 3, "fsdp", Recipe(micro=2, masked=True), marks=needs_fsdp2),
        pytest.param("fsdp", 3, "ddp", Recipe(micro=1), marks=needs_fsdp2),
        pytest.param("ddp", 3, "fsdp", Recipe(batch=2), marks=needs_fsdp2),
        pytest.param("hsdp", 4, "fsdp", Recipe(), marks=needs_fsdp2),
    ],
)
def test_a_terminated_job_resumes_at_another_size(tmp_path, before, world, after, recipe):
    assert launch(world, train, tmp_path, before, recipe, 0, 2) == [143] * world
    assert saved_steps(tmp_path) == [3]
    assert launch(2, train, tmp_path, after, recipe, 3) == [0, 0]
    assert saved_steps(tmp_path) == [3, STEPS]


def start(wrapper="ddp", **options):
    model, optimizer, _ = build(wrapper)
    return model, manage(model, optimizer, dataset(), global_batch_size=7, **options)


def ask_for_checkpoints(folder):
    model, run = start(checkpoint_path=folder, num_workers=1)
    session = run._session
    session.plan = Plan(1, knobs=Knobs(checkpoint_interval=3600, checkpoint_keep=9))
    for step in run.steps(8):
        assert session.step == step.number
        for batch in step.micro_batches():
            step.scale(mean_loss(model, batch)).backward()
        if step.number == 1 and not run.is_leader:
            run.checkpoint()
        if run.is_leader:  # the operator's news need not reach all ranks at once
            run._saver.checkpoints.wait()
            knobs = Knobs(
                checkpoint_interval=1e-9 if step.number == 5 else 3600,
                checkpoint_keep=9,
                checkpoint_request=41 if step.number >= 3 else 0,
            )
            session.plan = Plan(1, knobs=knobs)
    if run.is_leader:
        assert (session.saves().step, session.saves().request) == (8, 41)
    assert not list(start(checkpoint_path=folder)[1].steps(8))


def test_the_script_the_operator_and_the_clock_each_get_a_checkpoint(tmp_path):
    assert launch(2, ask_for_checkpoints, tmp_path) == [0, 0]
    assert saved_steps(tmp_path) == [2, 4, 6, 8]


def test_with_nowhere_to_save_a_request_warns_once_and_training_goes_on(caplog):
    schedule.warn_of_nowhere_to_save.cache_clear()
    model, run = start(wrapper=None)
    for step in run.steps(3):
        for batch in step.micro_batches():
            step.scale(mean_loss(model, batch)).backward()
        run.checkpoint()
    [warning] = caplog.messages
    assert "nowhere to save: set checkpoint_path" in warning
    assert step.number == 2


def make_mistakes(folder):
    rank = dist.get_rank()
    markers.VISIBLE_SECONDS = 0
    with pytest.raises(TypeError, match="not averaged over all 2 ranks"):
        start(wrapper=None)
    with pytest.raises(ValueError, match="all ranks must pass"):
        start(seed=rank)
    with pytest.raises(CheckpointError, match="1 of 2 ranks do not see"):
        start(checkpoint_path=folder / str(rank))
    with pytest.raises(CheckpointError, match="is damaged"):
        start(checkpoint_path=folder)
    model, run = start(micro_batch_size=2)
    with pytest.raises(RuntimeError, match="samples were lost"):
        list(run.steps(1))
    with pytest.raises(RuntimeError, match=r"must go through step\.scale"):
        for batch in next(run.steps(1)).micro_batches():
            mean_loss(model, batch).backward()
    with pytest.raises(ValueError, match="0 or more, not -1"):
        next(next(run.steps(1)).micro_batches(weigh=lambda _: -rank))


def test_mistakes_are_refused_on_every_rank(tmp_path):
    damaged = Folder(1, 0, 0, 0, tmp_path).path
    damaged.mkdir()
    (damaged / "manifest.json").touch()
    assert launch(2, make_mistakes, tmp_path) == [0, 0]


def train_alone(folder):
    dist.destroy_process_group()
    train(folder, None, Recipe(micro=3), 0)


def test_it_needs_no_process_group(tmp_path):
    assert launch(1, train_alone, tmp_path) == [0]

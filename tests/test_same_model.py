"""Real ranks end with the undisturbed run's weights, for a loss that couples its samples."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

import trimtab
from tests.checkpoint.samples import Box
from tests.oldest import fully_shard, needs_fsdp2, needs_muon
from tests.ranks import launch, rank
from trimtab.errors import Fatal
from trimtab.loops.managed import feed

BATCH, STEPS = 13, 6
MICRO_BATCHES = [3, 2, 4, 4]  # of three replicas, at a micro_batch_size of 4
DATA = torch.randn(BATCH * STEPS, 4, generator=torch.Generator().manual_seed(0)).double()


class Model(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head, self.noisy = nn.Linear(4, 4), noisy

    def forward(self, batch):
        """In-batch negatives. With noise also dropout, and LayerDrop by torch's generator."""
        hidden = batch + self.noisy * (random.random() + numpy.random.random()) / 9
        # First, since on the CPU dropout takes as many of those numbers as the batch is large.
        for layer, chance in zip(self.layers, [1, *torch.rand(2)], strict=True):
            if not (self.noisy and chance < 0.3):
                hidden = nn.functional.dropout(layer(hidden).tanh(), 0.2 * self.noisy)
        return nn.functional.cross_entropy(self.head(hidden) @ batch.T, torch.arange(len(batch)))


def shuffled(samples):
    return default_collate(random.sample(samples, len(samples)))


def build(how, noisy=False):
    torch.manual_seed(rank() if how == "fsdp, seeded by rank" else 0)
    model = Model(noisy).double()
    if how == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    elif how.startswith("fsdp"):
        for module in (*model.layers, model):
            fully_shard(module)
    matrices, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return model, [torch.optim.SGD(matrices, 0.3, 0.5), torch.optim.AdamW(biases, 0.1, eps=0.1)]


def start(how, model, optimizers, **options):
    options = {"global_batch_size": BATCH, "micro_batch_size": 4, "shuffle": False} | options
    return (trimtab.join if how == "join" else trimtab.manage)(model, optimizers, DATA, **options)


def take(step, loss_of, optimizers, summed=lambda step: False):
    if isinstance(step, trimtab.Step):
        with step:
            for batch in step.micro_batches():
                step.backward(loss_of(batch))
            step.commit(skip_update=bool(summed(step)))
        return
    for batch in step.micro_batches():
        step.scale(loss_of(batch)).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    return dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))


def oracle(edit=lambda model: None):
    model, optimizers = build("plain")
    for batch in DATA.split(BATCH):
        sum(model(each) * len(each) / BATCH for each in batch.split(MICRO_BATCHES)).backward()
        edit(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.state_dict())


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


def train(how, noisy, total, folder=None):
    model, optimizers = build(how, noisy)
    run = start(how, model, optimizers, checkpoint_path=folder, collate_fn=shuffled)
    for step in run.steps(total):
        take(step, model, optimizers)
        optimizers[0].param_groups[0]["lr"] *= 1 - noisy * random.random() / 9
    return weights_of(model)


def resume(folder, total):
    for how in ("join", "ddp", "fsdp"):
        if total == 2:
            assert_close(train(how, False, STEPS), oracle())
            undisturbed = train(how, True, STEPS)
            if rank() == 0:
                torch.save(undisturbed, folder / f"{how}.pt")
        weights = train(how, True, total, folder / how)
        if total == STEPS:
            assert_close(weights, torch.load(folder / f"{how}.pt"))


@pytest.mark.slow
def test_a_resume_at_any_size_keeps_the_micro_batches_and_their_noise(tmp_path):
    for world, total in ((3, 2), (2, 4), (1, 5), (5, STEPS)):
        assert launch(world, resume, tmp_path, total) == [0] * world


def draw_under_fsdp():
    for how, alike in (("fsdp", True), ("fsdp, seeded by rank", False)):
        (model, optimizers), drawn = build(how), []

        def loss_of(batch, model=model, drawn=drawn):
            drawn.append(torch.rand(()))
            return model(batch)

        for step in start(how, model, optimizers, global_batch_size=16).steps(1):
            take(step, loss_of, optimizers)
        dist.all_gather(both := [torch.empty(2), torch.empty(2)], torch.stack(drawn))
        assert torch.equal(*both) is alike and drawn[0] != drawn[1]


@needs_fsdp2
def test_under_fsdp_draws_are_alike_across_ranks_only_if_the_script_seeded_them_so():
    assert launch(2, draw_under_fsdp) == [0] * 2


def keep_an_optimizer_in_state(folder):
    for total in (3, STEPS):
        model, (first, second) = build("fsdp")
        run = start("fsdp", model, first, state={"second": second}, checkpoint_path=folder)
        for step in run.steps(total):
            take(step, model, [first, second])
    assert_close(weights_of(model), train("fsdp", False, STEPS))


@needs_fsdp2
def test_a_sharded_optimizer_in_state_resumes(tmp_path):
    assert launch(2, keep_an_optimizer_in_state, tmp_path) == [0] * 2


def change_the_batch(folder):
    for how in ("join", "ddp"):
        rows = []
        for size, total in ((BATCH, 2), (6, 4)):
            model, optimizers = build(how)
            options = {"global_batch_size": size, "micro_batch_size": None}
            for step in start(
                how, model, optimizers, checkpoint_path=folder / how, **options
            ).steps(total):
                take(
                    step,
                    lambda batch, m=model, rows=rows: rows.append(batch) or m(batch),
                    optimizers,
                )
        assert torch.equal(rows[2], DATA[2 * BATCH + 3 * rank() :][:3])


def test_another_global_batch_goes_on_from_the_same_sample(tmp_path):
    assert launch(2, change_the_batch, tmp_path) == [0] * 2


def drift():
    def scale_weight(model, optimizers, box):
        with torch.no_grad():
            next(model.parameters())[0, 0] *= 1 + box.content["by"]

    def halve_rate(model, optimizers, box):
        optimizers[1].param_groups[0]["lr"] /= 2

    def count(model, optimizers, box):
        box.content["ema"]["weight"] += 1

    for how in ("join", "ddp"):
        for habit, by, name in (
            (scale_weight, 1e-14, None),  # as another kind of GPU might round
            (scale_weight, 1e-3, r"model\.layers\.0\.weight"),
            (halve_rate, 0, "the learning rate of group 1"),
            (count, 0, r"state\['box'\]\.ema\.weight"),
        ):
            (model, optimizers), box = build(how), Box(by=by, ema={"weight": torch.zeros(9)})
            found = None
            try:
                for step in start(how, model, optimizers, state={"box": box}).steps(STEPS):
                    take(step, model, optimizers)
                    if step.number == 2 and rank() == 1:
                        habit(model, optimizers, box)
            except Fatal as error:
                found = pytest.ExceptionInfo.from_exception(error)
            assert (
                found.match(f"ranks 0 and 1 differ in {name},.* before step 4")
                if name
                else not found
            )


def test_ranks_that_drift_apart_are_told_in_what():
    assert launch(2, drift) == [0] * 2


def average_in_half_precision():
    torch.manual_seed(0)
    box = Box(weight=torch.randn(512, 512).bfloat16())
    model, optimizers = build("join")
    with pytest.raises(Fatal, match=r"state\['ema'\]\.weight"):
        for step in start("join", model, optimizers, state={"ema": box}).steps(STEPS):
            take(step, model, optimizers)
            box.content["weight"] += rank() * 0.003 * torch.randn(512, 512)


def differ_only_as_a_correct_script_may():
    for how in ("join", "ddp"):
        torch.manual_seed(rank())
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).double()
        state = {"ema": torch.optim.swa_utils.AveragedModel(model[0])}  # of unlike weights
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state["plateau"] = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        model = DistributedDataParallel(model) if how == "ddp" else model
        run = start(how, model, optimizer, state=state)
        for step in run.steps(STEPS):
            take(step, lambda batch, model=model: model(batch).sin().mean(), [optimizer])
            if step.number > 0:
                state["ema"].update_parameters(getattr(model, "module", model)[0])
            if how == "join":  # batch norm's statistics decide this
                state["plateau"].step(run.evaluate(lambda m=model: m(DATA).square().mean().item()))
        assert step.number == STEPS - 1


def test_a_small_drift_in_bfloat16_is_caught():
    assert launch(2, average_in_half_precision) == [0, 0]


def test_batch_norm_and_an_average_that_begins_unlike_are_no_drift():
    assert launch(2, differ_only_as_a_correct_script_may) == [0, 0]


def see_gradients_on_one_rank(folder):
    model, optimizers = build("join")
    run, seen = start("join", model, optimizers, checkpoint_path=folder), []

    def look(step):
        if rank() == 1:
            step.sum_gradients()
            seen.append(model.head.weight.grad.clone())
            if step.number == 1:
                run.checkpoint()

    for step in run.steps(STEPS):
        take(step, model, optimizers, look)
    expected = []
    assert_close(weights_of(model), oracle(lambda plain: expected.append(plain.head.weight.grad)))
    assert_close(seen, expected if rank() == 1 else [])
    assert list(folder.glob("step-000000002-*"))
    with pytest.raises(Fatal, match="only 1 of 3 workers skip the update"):
        for step in run.steps(STEPS + 1):
            take(step, model, optimizers, lambda _: rank() == 2)


def test_one_rank_may_look_at_the_gradients_but_not_skip_alone(tmp_path):
    assert launch(3, see_gradients_on_one_rank, tmp_path) == [0] * 3


def share_an_evaluation():
    model, optimizers = build("join", noisy=True)
    run, calls = start("join", model, optimizers), []

    def score(batch):
        calls.append(None)
        return model(batch), len(batch)

    alone = run.evaluate_sum(score, DATA.split(BATCH))  # as a joiner does
    assert len(calls) == STEPS
    for step in run.steps(1):
        assert run.evaluate_sum(score, DATA.split(BATCH)) == alone
        assert len(calls) == STEPS + 2
        take(step, model, optimizers)
    with pytest.raises(Fatal, match=r"only 1 of 3 workers called run\.evaluate_sum"):
        for step in run.steps(STEPS):
            take(step, model, optimizers)
            if run.is_leader:
                run.evaluate_sum(score, DATA.split(BATCH))


def test_an_evaluation_is_shared_out_and_sums_to_the_same():
    assert launch(3, share_an_evaluation) == [0] * 3


def shard_with_two_optimizers():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4), nn.Linear(4, 4)).double()
        muon = torch.optim.Muon([model[3].weight], 0.01)
        others = [each for each in model.parameters() if each is not model[3].weight]
        return model, [muon, torch.optim.AdamW(others, 0.1, eps=0.1)]

    def run_with(size, choose=lambda both: both, summed=lambda step: False):
        model, both = make()
        splits = [trimtab.Split("", ["0"], "2")]
        run = start(
            "join",
            model,
            choose(both),
            tensor_parallel_size=size,
            splits=splits,
            micro_batch_size=1,
        )
        for step in run.steps(3):
            take(step, lambda x: model(x).square().mean(), both, lambda s: summed(s, model))
            if choose(both) is not both:
                both[1].step()
        return run.state_dict()

    def mask(step, model):
        step.sum_gradients()
        model[3].bias.grad[0] = 0

    torch.testing.assert_close(
        run_with(2, summed=mask), run_with(1, summed=mask), rtol=0, atol=1e-6
    )
    with pytest.raises(Fatal, match="only a shard"):
        run_with(2, summed=lambda step, model: step.sum_gradients() or model[0].weight.grad.norm())
    with pytest.raises(Fatal, match="this AdamW has sharded weights"):
        run_with(2, choose=lambda both: both[0], summed=lambda *_: False)


@needs_muon
def test_shards_are_out_of_reach_of_edits_and_other_optimizers():
    assert launch(2, shard_with_two_optimizers) == [0] * 2


@pytest.mark.parametrize("world", [1, 2, 3, 5])
@pytest.mark.parametrize("in_lockstep", [False, True])
def test_every_micro_batch_runs_once_at_any_size(world, in_lockstep):
    cuts = [[range(3), range(3, 5)], [range(5, 9)], [range(9, 13)]]
    dealt = feed.deal_whole(cuts, world, in_lockstep)
    spans = sorted((span for each in dealt for span in each.spans), key=min)
    assert spans == [span for each in cuts for span in each]
    assert len(dealt) == (-(-3 // world) + 1 if in_lockstep else -(-4 // world))

"""Sharded training on real ranks, with no operator. Seven ranks at size four are 4+3."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.parallel import models
from tests.parallel.models import DATA, assert_close, build, join, loss_of, oracle, train
from tests.ranks import launch, rank
from trimtab.distributed import collectives
from trimtab.parallel.data import gradients
from trimtab.parallel.tensor.part import Part


def on_ranks(world, function, *arguments):
    assert launch(world, function, *arguments, process_group=False) == [0] * world


def count_elements(model):
    return sum(each.numel() for each in model.parameters() if not each.is_meta)


def follow_the_oracle(family, degree):
    gradients._FIRST_BUCKET_BYTES = gradients._BUCKET_BYTES = 10_000
    model = build(family)
    figures, plain = oracle(model)
    whole, parameters = count_elements(model), list(model.parameters())
    run = join(model, degree, splits=models.SPLITS.get(family))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert count_elements(model) < 0.7 * whole or (family, rank()) == ("qwen2", 2)
    assert_close(train(run, model), figures)
    assert_close(run.evaluate(lambda: loss_of(model, DATA)), loss_of(plain, DATA).detach())
    assert_close(run.state_dict(), dict(plain.state_dict()))


@pytest.mark.parametrize(
    ("family", "world", "degree"),
    [
        ("llama", 7, 4),
        ("gpt2", 7, 3),
        ("mistral", 4, 2),
        ("qwen2", 3, 2),
        ("neox", 3, 3),
        ("qwen3", 5, 5),
    ],
)
def test_replicas_of_any_degrees_follow_one_plain_process(family, world, degree):
    on_ranks(world, follow_the_oracle, family, degree)


def drop_out(recompute, folder):
    model, masks = build("gpt2 with dropout"), []
    if recompute:
        model.gradient_checkpointing_enable()
    block = model.transformer.h[1]
    block.attn.c_attn.register_forward_hook(lambda *_: masks.append(torch.rand(8)))
    block.register_forward_hook(lambda *given: masks.append(given[2].detach()))
    run = join(model, 2)
    train(run, model)
    replicated = block.ln_1.weight.detach()
    torch.save((masks[:2], replicated, run.state_dict()), folder / f"{recompute}-{rank()}")


def test_dropout_is_shared_where_activations_are_and_survives_recomputation(tmp_path):
    on_ranks(4, drop_out, False, tmp_path)
    on_ranks(4, drop_out, True, tmp_path)
    masks, replicated, weights = zip(
        *(torch.load(tmp_path / f"False-{r}") for r in range(4)), strict=True
    )
    assert len({tuple(inside.tolist()) for inside, _ in masks}) == 4
    assert torch.equal(masks[0][1], masks[1][1]) and torch.equal(masks[2][1], masks[3][1])
    assert all(torch.equal(each, replicated[0]) for each in replicated)
    assert_close(torch.load(tmp_path / "True-0")[2], weights[0])


def start_from_meta(family):
    plain = build(family)
    torch.manual_seed(5)
    for parameter in plain.parameters():
        vars(parameter).pop("_is_hf_initialized", None)
    plain.apply(plain._init_weights)
    model, sizes, hold = build(family, "meta"), [], Part.hold

    def measure(part, units):
        hold(part, units)
        sizes.append(count_elements(model))

    Part.hold = measure
    run = join(model, 3, seed=5)
    assert max(sizes) < 0.75 * count_elements(plain)
    assert_close(run.state_dict(), dict(plain.state_dict()))
    assert_close(train(run, model), oracle(plain)[0])


@pytest.mark.parametrize(("family", "world"), [("llama", 6), ("gpt2", 3)])
def test_a_meta_model_is_initialised_as_a_whole_one_would_be_but_is_never_whole(family, world):
    on_ranks(world, start_from_meta, family)


def resume(degree, steps, folder):
    model = build("llama", "meta" if steps > 1 else "cpu")
    run = join(model, degree, checkpoint_path=folder)
    assert_close(train(run, model, steps), oracle(build("llama"), steps)[0][-1:])


def test_checkpoints_load_at_any_degree_and_in_plain_pytorch(tmp_path):
    for steps, (world, degree) in enumerate([(5, 3), (2, 1), (4, 4), (3, 2)], start=1):
        on_ranks(world, resume, degree, steps, tmp_path)
    loaded = {"model": build("llama").state_dict()}
    dcp.load(loaded, checkpoint_id=max(tmp_path.iterdir()))
    assert_close(loaded["model"], oracle(build("llama"), 4)[1].state_dict())


def run_out_of_memory():
    model, sizes = build("gpt2"), []
    figures, _ = oracle(model)

    def fit_two(_, inputs):
        sizes.append(len(inputs[0]))
        if rank() == 1 and sizes[-1] > 2:
            raise torch.OutOfMemoryError

    model.transformer.h[1].mlp.register_forward_pre_hook(fit_two)
    assert_close(train(join(model, 2, micro_batch_size=4), model), figures)
    assert sizes == ([4] + [2] * 6 if rank() < 2 else [3] * 4)


def test_one_worker_out_of_memory_shrinks_its_whole_replicas_micro_batch():
    on_ranks(4, run_out_of_memory)


def overlap():
    gradients._FIRST_BUCKET_BYTES = gradients._BUCKET_BYTES = 1
    model, calls, all_to_all = build("gpt2"), [], collectives.all_to_all
    run = join(model, 2, micro_batch_size=models.BATCH)

    def await_a_reduction(_):
        run._manager.member.group.wait_for_jobs()
        assert calls

    train(run, model, 1)
    collectives.all_to_all = lambda *given, **named: calls.append(1) or all_to_all(*given, **named)
    model.transformer.h[0].ln_1.weight.register_hook(await_a_reduction)
    train(run, model, 2)


def test_gradients_cross_replicas_before_the_backward_pass_ends():
    on_ranks(3, overlap)


def call_alone(family):
    model, sizes = build(family), []
    weights, loss = copy.deepcopy(dict(model.state_dict())), loss_of(model, DATA).detach()
    figures, run = oracle(model)[0], join(model, 2)
    for module in model.modules():
        module.register_forward_hook(lambda *_: sizes.append(count_elements(model)))
    if rank() == 0:
        assert_close(run.state_dict(), weights)
    if rank() < 2:
        with torch.inference_mode():
            assert_close(run.evaluate(torch.inference_mode()(lambda: loss_of(model, DATA))), loss)
    assert_close(train(run, model), figures)
    assert max(sizes) < 0.8 * count_elements(build(family))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_worker_whose_replica_is_elsewhere_gathers_layer_by_layer(family):
    on_ranks(4, call_alone, family)


def make_mistakes():
    model = build("gpt2")
    run = join(model, 2)
    train(run, model, 1)
    with pytest.raises(RuntimeError, match="model is sharded: call it inside"):
        loss_of(model, DATA)
    with pytest.raises(IndexError):
        run.evaluate(lambda: loss_of(model, DATA + models.TOKENS))
    with pytest.raises(RuntimeError, match="computed different losses"):
        train(run, model, 2, lambda *given: loss_of(*given) + model.lm_head.weight.square().sum())
    with pytest.raises(RuntimeError, match="every worker must make the same calls"):
        run.evaluate(lambda: loss_of(model, DATA)) if rank() else train(run, model, 2)


def test_calls_that_would_mix_up_collectives_are_refused():
    on_ranks(2, make_mistakes)

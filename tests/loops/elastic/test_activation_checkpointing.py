"""Activation checkpointing that the script did not ask for changes no gradient, or is withdrawn."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.parallel import models
from tests.ranks import launch
from tests.runtime.loops import Block, Loop, build, loss_of, oracle
from trimtab.protocol.tuning import Settings

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing.*:FutureWarning")

ON, OFF = Settings(1, activation_checkpointing=True), Settings(1, activation_checkpointing=False)


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    return calls


def train_with_dropout(how, settings, folder):
    loop = Loop(how, build(dropout=0.3), micro_batch_size=5)
    parameters, calls = list(loop.model.parameters()), count_calls(loop.model[1].up)
    loop.ask(settings)
    loop.train(4)
    assert len(calls) >= 21 if settings == ON else len(calls) == 12
    assert all(a is b for a, b in zip(parameters, loop.model.parameters(), strict=True))
    assert "forward" not in vars(loop.model[1])
    weights = loop.weights()
    if loop.run.is_leader:
        torch.save(weights, folder / str(settings == ON))


@pytest.mark.parametrize("how", ["elastic", "sharded"])
def test_dropout_draws_the_same_masks(tmp_path, how):
    for settings in (ON, OFF):
        if how == "sharded":
            codes = launch(2, train_with_dropout, how, settings, tmp_path, process_group=False)
            assert codes == [0, 0]
        else:
            train_with_dropout(how, settings, tmp_path)
    on, off = (torch.load(tmp_path / name) for name in ("True", "False"))
    torch.testing.assert_close(on, off, rtol=0, atol=0)


class Averaging(Block):
    def __init__(self, dropout):
        super().__init__(dropout)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, hidden):
        self.mean.data.lerp_(hidden.detach().mean(0), 0.1)
        return super().forward(hidden - self.mean)


class Counting(Block):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden)


class Gambling(Block):
    def forward(self, hidden):
        random.random()
        return super().forward(hidden)


class Overwriting(Block):
    def forward(self, hidden):
        return super().forward(hidden.mul_(0.5).clone())


class Outliving(Block):
    """Its input is changed by its caller, before the backward pass."""

    def __call__(self, hidden):
        return hidden.add_(super().__call__(hidden))

    def forward(self, hidden):
        return super().forward(hidden + 1)


@pytest.mark.parametrize("block", [Averaging, Counting, Gambling, Overwriting, Outliving])
@pytest.mark.parametrize("asked_in", [0, 3])
def test_a_block_that_cannot_run_twice_takes_the_knob_away(block, asked_in):
    loop = Loop("elastic", build(block=block))
    loop.train(6, before=lambda number: number == asked_in and loop.ask(ON))
    assert loop.session.profile().settings.activation_checkpointing is None
    loop.assert_weights(oracle(6, build(block=block)))


def test_no_knob_without_blocks_or_with_compiled_ones():
    compiled = build()
    compiled[2].compile(backend="eager")
    for model in (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double(), compiled):
        loop = Loop("elastic", model)
        next(loop.run.steps(1))
        assert loop.session.profile().settings.activation_checkpointing is None


def compile_a_function():
    loop = Loop("elastic")
    loop.train(3, loss_of=torch.compile(loss_of, backend="eager", fullgraph=True))
    loop.ask(ON)
    loop.train(5)
    assert loop.session.profile().settings.activation_checkpointing is None


def test_no_knob_once_something_has_been_compiled():
    assert launch(1, compile_a_function, process_group=False) == [0]


@pytest.mark.parametrize("by_script", [False, True])
def test_hugging_faces_own_switch_turns_both_ways(by_script):
    model = models.build("llama")
    plain = copy.deepcopy(model)
    if by_script:
        model.gradient_checkpointing_enable()
    loop = Loop("elastic", model, list(models.DATA), global_batch_size=7, shuffle=False)
    asked, runs = [ON, OFF, Settings(2), Settings(2)], []
    calls = count_calls(model.model.layers[0].mlp)
    for _ in loop.steps(4, models.loss_of, before=lambda number: loop.ask(asked[number])):
        runs.append((len(calls), loop.session.profile().settings.activation_checkpointing))
        calls.clear()
    assert runs == [(1 + on, on) for on in (by_script, True, False, by_script)]
    assert model.is_gradient_checkpointing == by_script
    untuned = Loop("elastic", plain, list(models.DATA), global_batch_size=7, shuffle=False)
    untuned.train(4, loss_of=models.loss_of)
    loop.assert_weights(untuned.weights())


def test_a_cache_that_the_script_has_filled_takes_the_knob_away():
    def prefixed(model, text):
        with torch.no_grad():
            output = model(text[:, :3], use_cache=True)
        name = next(name for name, each in output.items() if hasattr(each, "get_seq_length"))
        return model(text[:, 3:], **{name: output[name]}).logits.square().mean()

    loops = [Loop("elastic", models.build("llama"), list(models.DATA)) for _ in range(2)]
    loops[0].ask(ON)
    for loop in loops:
        loop.train(3, loss_of=prefixed)
    loops[0].assert_weights(loops[1].weights())
    assert loops[0].session.profile().settings.activation_checkpointing is None


def test_hugging_faces_switch_is_off_without_gradients_where_older_versions_drop_the_cache():
    switches = []

    def looking(model, text):
        for enabled in False, True:
            with torch.set_grad_enabled(enabled):
                switches.append(model.is_gradient_checkpointing)
        return models.loss_of(model, text)

    loop = Loop("elastic", models.build("llama"), list(models.DATA))
    loop.ask(ON)
    loop.train(2, loss_of=looking)
    assert switches[-2:] == [False, True]


@pytest.mark.parametrize(("independent", "fits"), [(True, 0), (False, 2)])
def test_a_script_gets_it_back_if_one_sample_or_a_whole_micro_batch_needs_it(independent, fits):
    model = models.build("llama")
    model.gradient_checkpointing_enable()

    def needy(model, text):
        if not model.is_gradient_checkpointing and len(text) > fits:
            raise torch.OutOfMemoryError
        return models.loss_of(model, text)

    options = {"global_batch_size": 4, "independent_samples": independent}
    loop = Loop("elastic", model, list(models.DATA), **options)
    loop.ask(OFF)
    assert loop.train(3, loss_of=needy) == [[4]] * 3
    assert loop.session.profile().settings.activation_checkpointing is None

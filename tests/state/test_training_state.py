import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.checkpoint.samples import Box, Trainer, assert_same
from trimtab.state.capture import StateError
from trimtab.state.training_state import TrainingState


def hand_over(donor, receiver):
    sent = donor.capture()
    landing = receiver.prepare(sent.skeleton)
    assert list(landing.slices) == list(sent.slices)
    for name, piece in landing.slices.items():
        piece.tensor.copy_(sent.slices[name].tensor)
    receiver.adopt(landing)


def plain(model, **extras):
    return TrainingState(model, torch.optim.SGD(model.parameters()), extras)


@pytest.mark.parametrize("optimizer", [torch.optim.NAdam, torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize(("donor_steps", "own_steps"), [(3, 0), (3, 2), (0, 2)])
def test_a_receiver_equals_its_donor_and_stays_so(optimizer, donor_steps, own_steps):
    donor = Trainer(0, donor_steps, optimizer=optimizer)
    receiver = Trainer(1, own_steps, optimizer=optimizer)
    donor.model.norm.bias.requires_grad_(False)
    hand_over(donor.state, receiver.state)
    assert_same(receiver.everything(), donor.everything())
    assert_same(receiver.train(3).everything(), donor.train(3).everything())
    assert receiver.model.head.weight is receiver.model.embed.weight


def test_capturing_changes_nothing_and_copies_nothing():
    trainer = Trainer()
    slices = trainer.state.capture().slices
    assert_same(trainer.everything(), Trainer().everything())
    assert slices["model.turned"].tensor.data_ptr() == trainer.model.turned.data_ptr()
    assert "model.embed.weight" in slices
    assert not {"model.head.weight", "model.cache"} & slices.keys()


def test_state_lands_in_live_tensors_and_is_not_copied_again():
    donor, receiver = Trainer(0, 2), Trainer(1, 1)
    moment = receiver.optimizer.state[receiver.model.turned]["exp_avg"]
    landing = receiver.state.prepare(donor.state.capture().skeleton).slices
    assert landing["model.turned"].tensor.data_ptr() == receiver.model.turned.data_ptr()
    assert landing["optimizer.state.turned.exp_avg"].tensor.data_ptr() == moment.data_ptr()
    hand_over(donor.state, receiver.state)
    after = receiver.optimizer.state[receiver.model.turned]["exp_avg"]
    assert after.data_ptr() == moment.data_ptr()


def test_tensors_that_share_memory_only_at_the_receiver_are_parted():
    theirs, ours = nn.Linear(2, 2), nn.Linear(2, 2)
    average = Box(weight=ours.weight.detach())
    hand_over(plain(theirs, average=Box(weight=torch.ones(2, 2))), plain(ours, average=average))
    assert torch.equal(ours.weight, theirs.weight)
    assert torch.equal(average.content["weight"], torch.ones(2, 2))


def test_optimizer_state_follows_names_and_not_positions():
    theirs, ours = nn.Linear(2, 3), nn.Linear(2, 3)
    sender = torch.optim.Adam([theirs.weight, theirs.bias])
    taker = torch.optim.Adam([ours.bias, ours.weight])
    theirs(torch.ones(2)).sum().backward()
    sender.step()
    hand_over(TrainingState(theirs, sender, {}), TrainingState(ours, taker, {}))
    assert_same(taker.state[ours.bias], sender.state[theirs.bias])


def test_compiled_modules_keep_their_plain_names():
    theirs, ours = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    layer = ours[0]
    ours[0] = torch.compile(layer, backend="eager")
    state = plain(torch.compile(ours, backend="eager"))
    assert list(state.capture().slices) == ["model.0.weight", "model.0.bias"]
    hand_over(plain(theirs), state)
    assert torch.equal(layer.weight, theirs[0].weight)


def test_what_cannot_be_captured_is_refused_at_once():
    model = nn.Linear(2, 2)
    with pytest.raises(StateError, match=r"shape \(7,\) that is not in the model"):
        TrainingState(model, torch.optim.SGD([nn.Parameter(torch.ones(7))]), {})
    with pytest.raises(StateError, match=r"state\['epoch'\], a int, has no state_dict"):
        plain(model, epoch=3)
    with pytest.raises(StateError, match="is a TwoTensor"):
        plain(model, box=Box(pair=TwoTensor(torch.ones(1), torch.ones(1))))
    with pytest.raises(StateError, match=r"both named extras\.box\.a\.b"):
        plain(model, box=Box(**{"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.model.double(), "float32 .* there and torch.float64"),
        (lambda t: setattr(t.model, "flags", torch.ones(4) > 0), r"model.flags .*\(3,\).*\(4,\)"),
        (lambda t: t.model.add_module("more", nn.Linear(1, 1)), "more.weight is absent there"),
        (lambda t: setattr(t.model, "head", nn.Linear(6, 11, False)), "tied to model.embed"),
        (lambda t: t.optimizer.param_groups[0]["params"].pop(), "in group 0 there and absent"),
    ],
)
def test_another_model_is_refused(change, message):
    receiver = Trainer()
    change(receiver)
    with pytest.raises(StateError, match=message):
        receiver.state.prepare(Trainer().state.capture().skeleton)


def test_other_extras_are_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(StateError, match=r"state\['lr'\] is absent there"):
        plain(model, lr=Box()).prepare(plain(model).capture().skeleton)

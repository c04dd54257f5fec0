"""What `join` must do on a GPU besides its collectives, on the stand-in."""

import pytest
import torch
from torch import nn

import trimtab
from tests.standin import ranks
from trimtab.loops.elastic import vote

pytestmark = pytest.mark.slow

_ROW_BYTES = 4 << 20


class Hungry(nn.Linear):
    """Each sample has activations that take a row of memory, in each of four layers."""

    def forward(self, batch):
        hidden = super().forward(batch).expand(-1, _ROW_BYTES // 4)
        for _ in range(4):
            hidden = hidden.tanh()
        return hidden.mean()


def train(model, steps, samples=8):
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.1), []
    run = trimtab.join(model, optimizer, torch.ones(64, 1), global_batch_size=samples)
    for step in run.steps(steps):
        with step:
            for batch in step.micro_batches():
                step.backward(model(batch))
            step.commit()
            sizes.append(len(batch))
    return run, sizes


def train_without_choosing_a_gpu():
    train(Hungry(1, 1).to("standin:1"), steps=2, samples=2)
    assert (torch.standin.current_device(), torch.standin.opened()) == (1, [1])


def test_a_worker_opens_only_its_own_gpu():
    assert ranks.launch(1, train_without_choosing_a_gpu, process_group=False, devices=2) == [0]


def run_out_of_memory():
    cast, reserved = vote.cast, []

    def watch(group, ballot, *rest):
        if ballot.retry:
            reserved.append(torch.standin.memory_reserved())
        return cast(group, ballot, *rest)

    vote.cast = watch
    _, sizes = train(Hungry(1, 1).to(ranks.device()), steps=2, samples=16)
    assert reserved and max(reserved) < _ROW_BYTES, "the failed pass still held memory in the vote"
    assert max(sizes) < 8


def test_the_vote_after_running_out_of_memory_has_the_activations_room():
    env = {"STANDIN_MEMORY": str(24 * _ROW_BYTES)}
    assert ranks.launch(2, run_out_of_memory, process_group=False, env=env) == [0, 0]

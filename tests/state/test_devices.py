"""The meta device stands in for a GPU."""

import torch
from torch import nn

from trimtab.state.training_state import TrainingState


def state_on(device):
    model = nn.Linear(3, 2, device=device)
    return model, torch.optim.Adafactor(model.parameters())


def test_optimizer_state_from_a_cpu_follows_its_parameters_to_a_gpu():
    model, optimizer = state_on("cpu")
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    skeleton = TrainingState(model, optimizer, {}).capture().skeleton
    model, optimizer = state_on("meta")
    state = TrainingState(model, optimizer, {})
    state.adopt(state.prepare(skeleton))
    places = {name: each.device.type for name, each in optimizer.state[model.weight].items()}
    assert places == {"step": "cpu", "row_var": "meta", "col_var": "meta"}

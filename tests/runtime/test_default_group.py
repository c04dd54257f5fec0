"""Which device a rank uses. Its current GPU is simulated."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from trimtab.runtime.default_group import DefaultGroup, compute_device


@pytest.fixture(autouse=True)
def group_of_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("backends", "model", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:1"),
        ("cuda:nccl,cpu:gloo", "cuda:3", "cpu"),
    ],
)
def test_votes_go_by_the_models_gpu_if_not_by_the_cpu(monkeypatch, backends, model, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda: backends)
    assert DefaultGroup(torch.device(model))._device == torch.device(expected)


def test_a_model_that_fsdp_offloads_computes_on_its_gpu(monkeypatch):
    weight = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
    model = nn.ParameterList([weight])
    assert compute_device(model) == torch.device("cpu")
    monkeypatch.setattr(DTensor, "device_mesh", SimpleNamespace(device_type="cuda"))
    assert compute_device(model) == torch.device("cuda:1")

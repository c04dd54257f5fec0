"""Hugging Face's Trainer on two ranks, against a plain Trainer in one process on the CPU."""

import importlib.util
import os

import torch
import torch.distributed as dist

import trimtab
from tests.gpu.checks import ranks, training
from trimtab import devices


def test_trainer(tmp_path):
    for library in ("transformers", "accelerate"):
        assert importlib.util.find_spec(library), f"this check needs {library} beside torch"
    ranks.launch(2, train, tmp_path)


def train(device, folder):
    results = {}
    if device.type != "cuda":
        introduce_to_accelerate(device)
    for dtype in training.TOLERANCES:
        trainer = make(folder / str(dtype), dtype, dtype, use_cpu=False)
        trimtab.manage_trainer(trainer).train()
        assert (trainer.model.head.weight.device, trainer.args.world_size) == (device, 2)
        results[dtype] = {name: each.cpu() for name, each in trainer.model.state_dict().items()}
    dist.destroy_process_group()
    if os.environ["RANK"] == "0":
        for name in ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        for dtype, weights in results.items():
            training.assert_close("trainer", weights, dtype, *plain(folder / "plain", dtype))


def make(out, start, dtype, **arguments):
    """The weights begin as `start` rounds them."""
    from tests.loops.hugging_face import recipe  # after the fork: the import may open the driver

    def model():
        return recipe.Coupled(lambda *_: 0).to(start).to(dtype)

    steps = {"max_steps": training.STEPS, "dataloader_drop_last": True, "learning_rate": 2.0}
    return recipe.make(out, model, **steps | arguments)


def plain(out, start):
    """Return the first weights, the last, and the last if each step lacked a micro-batch."""
    found = []
    for accumulation in (3, 2):
        shape = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulation}
        trainer = make(out, start, torch.float64, **shape)
        found = found or [{name: each.clone() for name, each in trainer.model.state_dict().items()}]
        trainer.train()
        found.append(trainer.model.state_dict())
    return found


def introduce_to_accelerate(device):
    """It knows devices only by name. Have it treat the stand-in as it does a CUDA device."""
    from accelerate import DistributedType, PartialState

    prepare_backend, set_device = PartialState._prepare_backend, PartialState.set_device

    def prepare(state, cpu=False, *others):
        if cpu:
            return prepare_backend(state, cpu, *others)
        return f"{device.type}:nccl", DistributedType.MULTI_GPU

    def select(state):
        if not state._cpu:
            state.device = device
            devices.module(device).set_device(device)
        set_device(state)

    PartialState._prepare_backend, PartialState.set_device = prepare, select

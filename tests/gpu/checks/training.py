"""The Elastic suite's recipe in each loop, and how near to one plain process each must come."""

import functools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import default_collate

import trimtab
from tests.loops.elastic import recipe
from trimtab import devices

STEPS = 4
# Of `error`. On a CPU, bf16's rounding makes 0.02, and one lost micro-batch 0.09.
TOLERANCES = {torch.float64: 1e-9, torch.bfloat16: 0.05}
_OPTIONS = {"global_batch_size": recipe.BATCH, "micro_batch_size": 3, "shuffle": False}


def elastic(device, dtype, steps, **options):
    """Like the other loops, return the weights and the numbers of the steps that it took."""
    model, optimizer, scheduler = recipe.build(device, dtype, _make_uniform)
    options |= _OPTIONS | {"state": {"lr": scheduler}, "splits": recipe.SPLITS}
    run, taken = trimtab.join(model, optimizer, recipe.dataset(), **options), []
    for step in run.steps(steps):
        with step:
            for batch in step.micro_batches():
                step.backward(model(batch), weight=recipe.count_labels(batch))
            step.commit(max_grad_norm=recipe.MAX_NORM)
        taken.append(step.number)
    return run.state_dict(), taken


def tensor_parallel(device, dtype, steps, **options):
    return elastic(device, dtype, steps, tensor_parallel_size=2, **options)


def ddp(device, dtype, steps, **options):
    _join_default_group(device)
    model, optimizer, scheduler = recipe.build(device, dtype, _make_uniform)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    taken = _manage(wrapped, optimizer, scheduler, steps, options)
    return _on_cpu(model), taken


def fsdp2(device, dtype, steps, **options):
    def shard(model):
        _make_uniform(model)
        for module in (model.attention, *model.layers, model):
            fully_shard(module, mesh=mesh)

    _join_default_group(device)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    model, optimizer, scheduler = recipe.build(device, dtype, shard)
    taken = _manage(model, optimizer, scheduler, steps, options)
    return _on_cpu(model), taken


def _make_uniform(model):
    model.uniform = True


def _join_default_group(device):
    if not dist.is_initialized():
        devices.module(device).set_device(device)
        dist.init_process_group(f"{device.type}:nccl")


def _manage(model, optimizer, scheduler, steps, options):
    options |= _OPTIONS | {"state": {"lr": scheduler}}
    run, taken = trimtab.manage(model, optimizer, recipe.dataset(), **options), []
    for step in run.steps(steps):
        for batch in step.micro_batches(weigh=recipe.count_labels):
            step.scale(model(batch)).backward()
        _update(model, optimizer, scheduler)
        taken.append(step.number)
    return taken


def _update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), recipe.MAX_NORM)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def _on_cpu(model):
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).cpu()
        for name, each in model.state_dict().items()
    }


@functools.cache
def _plain(dtype, steps, lost=0):
    """One process on the CPU, in float64, from `dtype`'s weights. Step 1 may lose some samples."""
    model, optimizer, scheduler = recipe.build(dtype=dtype, shard=_make_uniform)
    model.double()
    for step in range(steps):
        indices = recipe.indices(step)[lost * (step == 1) :]
        model(default_collate([recipe.dataset()[i] for i in indices])).backward()
        _update(model, optimizer, scheduler)
    return model.state_dict()


def assert_plain(name, weights, dtype):
    plain = functools.partial(_plain, dtype)
    assert_close(
        name,
        weights,
        dtype,
        plain(0),
        plain(STEPS),
        plain(STEPS, lost=_OPTIONS["micro_batch_size"]),
    )


def assert_close(name, weights, dtype, start, expected, faulty):
    """`faulty` has the weights of a run with a small fault, which no rounding may bring to pass."""

    def error(actual):
        """The distance from the right weights, as a share of the way that training took them."""
        return (_distance(actual, expected) / _distance(start, expected)).item()

    rank, tolerance = os.environ["RANK"], TOLERANCES[dtype]
    print(f"rank {rank}, {name}, {dtype}: error {error(weights):.2g}, a fault {error(faulty):.2g}")
    assert {each.dtype for each in weights.values()} == {dtype}
    assert error(weights) < tolerance < error(faulty) - error(weights)


def _distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    return torch.cat([(ours[name].double() - theirs[name]).flatten() for name in ours]).norm()

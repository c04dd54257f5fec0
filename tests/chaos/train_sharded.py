"""FSDP2 and tensor parallelism on a stream: `python -m tests.chaos.train_sharded STEPS`.

Like most scripts, it builds a mesh that fits only some world sizes. The end-to-end test of
snapshots runs it too.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, parallel

import trimtab
from tests.chaos import training
from tests.chaos.board import Board
from tests.loops.elastic import faults
from tests.loops.elastic.scenario import note
from tests.loops.managed import layouts
from trimtab import protocol
from trimtab.pod.ipc import PLAN_VARIABLE

WIDTH, SAVE_EVERY = 2, 6


def stream(index, count):
    """Together, the streams give step n the samples from n * BATCH on."""
    data, share = layouts.dataset(), layouts.BATCH // count
    for first in itertools.count(index * share, layouts.BATCH):
        for number in range(first, first + share):
            yield *data[number % len(data)], number


def alone(steps):
    """The final weights, and each step's samples."""
    with training.one_thread():
        weights, _ = layouts.oracle(steps)
    return weights, [range(n * layouts.BATCH, (n + 1) * layouts.BATCH) for n in range(steps)]


def build():
    shape = dist.get_world_size() // WIDTH, WIDTH
    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")), layouts.Model()
    for block in model.blocks.values():
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        fsdp.fully_shard(parallel.parallelize_module(block, mesh["tp"], plan), mesh=mesh["dp"])
    return mesh, fsdp.fully_shard(model, mesh=mesh["dp"])


def main(steps, loader_workers=0):
    board, trail = Board(Path()), training.Trail()
    faults.mark_points(board.reach)
    training.mark_snapshots(board.reach)
    board.reach("start")
    dist.init_process_group("gloo")
    mesh, model = build()
    scheduler = layouts.make_scheduler(optimizer := layouts.make_optimizer(model))
    run = trimtab.manage(
        model,
        optimizer,
        stream,
        global_batch_size=layouts.BATCH,
        state={"lr": scheduler, "trail": trail},
        data_parallel_mesh=mesh["dp"],
        num_workers=loader_workers,
    )
    place = {"plan": int(os.environ[PLAN_VARIABLE]), "rank": dist.get_rank()}
    for step in run.steps(steps):
        board.keep_pace(step.number)
        samples = []
        for tokens, labels, numbers in step.micro_batches(weigh=layouts.count_labels):
            board.reach("forward")
            loss = step.scale(layouts.cross_entropy(model(tokens), labels))
            board.reach("backward")
            loss.backward()
            samples += numbers.tolist()
        if mesh["tp"].get_local_rank() == 0:
            note("samples", step=step.number, samples=samples, **place)
        optimizer.step()
        board.reach("update")
        scheduler.step()
        optimizer.zero_grad()
        trail.steps.append([step.number, place["plan"]])
        pod = os.environ[protocol.POD_VARIABLE]
        note("commit", step=step.number, size=dist.get_world_size(), pod=pod, **place)
        if step.number % SAVE_EVERY == 0 and Path("saved").exists():
            run.checkpoint()
    state = model.state_dict().items()
    weights = {n: each.full_tensor() if isinstance(each, DTensor) else each for n, each in state}
    if place["rank"] == 0:
        with open("result.pt", "wb") as file:
            board.reach("result")
            torch.save({"weights": weights, "trail": trail.steps}, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

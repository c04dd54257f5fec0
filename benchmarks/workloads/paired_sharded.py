"""torch's own tensor and data parallelism and ours, at 4+4, taking turns in the same processes."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

from benchmarks.journal import Journal
from benchmarks.workloads import sharded
from benchmarks.workloads.elastic import train
from benchmarks.workloads.model import dataset
from benchmarks.workloads.paired import take_turns


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, sharded.SIZE), mesh_dim_names=("data", "tensor"))
    plain_model, _ = sharded.gpt(sharded.SMALL)
    styles = {f"blocks.*.{name}": ColwiseParallel() for name in ("qkv", "up")}
    styles |= {f"blocks.*.{name}": RowwiseParallel() for name in ("out", "down")}
    styles["tokens"] = RowwiseParallel(input_layouts=Replicate())
    styles["head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(plain_model, mesh["tensor"], styles)
    for block in plain_model.blocks:
        block.heads //= sharded.SIZE
    _pre_dp_module_transform(plain_model)
    parallel = DistributedDataParallel(plain_model, process_group=mesh["data"].get_group())
    plain_optimizer = torch.optim.AdamW(parallel.parameters(), lr=3e-4, fused=True)
    text = dataset(sharded.SMALL["context"])[: sharded.BATCH].chunk(2)[mesh.get_local_rank("data")]

    def plain_step() -> None:
        plain_optimizer.zero_grad()
        parallel(text).backward()
        plain_optimizer.step()

    model, optimizer = sharded.gpt(sharded.SMALL)
    steps = sharded.join(model, optimizer).steps(10**9)
    take_turns(Journal(folder), plain_step, lambda: train(next(steps), model), blocks=40)
    steps.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

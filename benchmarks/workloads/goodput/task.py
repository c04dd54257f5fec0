"""What all the systems train, how patient they are, and how they tell what they did."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.journal import Journal
from benchmarks.workloads.faults import allow_hang
from benchmarks.workloads.goodput import storage
from benchmarks.workloads.pacing import pace_step
from trimtab.examples.gpt_ddp import GPT

WORKERS = 4
CONTEXT = 4  # so few tokens that the real work fits well within a paced step
LATE_SECONDS = 3  # a rank that is later than this counts as hung
CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Task:
    """The benchmark leaves it in a run's folder, for the scripts."""

    steps: int  # after which the ranks leave their weights
    width: int = 1024  # 51 million parameters
    step_seconds: float = 5
    bytes_per_second: float = math.inf  # of the storage

    def write(self, folder: Path) -> None:
        (folder / "task.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Task":
        return cls(**json.loads((folder / "task.json").read_text()))

    def empty_model(self) -> GPT:
        with torch.device("meta"):
            return GPT(CONTEXT, self.width, layers=4, heads=8)

    @property
    def state_bytes(self) -> int:
        """Of the weights and AdamW's two moments, on all ranks together."""
        return 3 * sum(each.nbytes for each in self.empty_model().parameters())


def initialize(model: GPT, shard: int = 0, shards: int = 1) -> torch.optim.Optimizer:
    """Give the model the same weights however it is sharded, each rank drawing only its own."""
    model.to_empty(device="cpu")
    blocks = WORKERS // shards
    for number, (name, weight) in enumerate(model.state_dict().items()):
        local = _local(weight)
        if local.dim() == 1:
            local.fill_(name.endswith("weight"))
            continue
        bound = local.size(1) ** -0.5
        for index, block in enumerate(local.chunk(blocks), shard * blocks):
            generator = torch.Generator().manual_seed(number * WORKERS + index)
            block.uniform_(-bound, bound, generator=generator)
    # With the default `eps`, rounding alone would move the keys' bias, whose gradient is 0.
    return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6, fused=True)


class Worker:
    """A rank's paced model, sharded over the default group, and its entries in the journal."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.task, self._folder, self._rank = Task.read(folder), folder, rank
        self._journal, self._begun = Journal(folder), False
        allow_hang()
        storage.limit(folder / CHECKPOINTS, self.task.bytes_per_second)
        self.model = self.task.empty_model()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        self.optimizer = initialize(self.model, dist.get_rank(), dist.get_world_size())
        pace_step(self.model, list(self.model.blocks), self.optimizer, self.task.step_seconds)

    def begin(self) -> None:
        """Call it before each step. A process's first ends its recovery."""
        if not self._begun:
            self._begun = True
            self._journal.add(event="ready", rank=self._rank)

    def commit(self, steps: int) -> None:
        """The model has now taken `steps`. After the last, leave its shards for the benchmark."""
        self._journal.add(event="commit", rank=self._rank, steps=steps)
        if steps == self.task.steps:
            shards = {name: _local(each) for name, each in self.model.state_dict().items()}
            file = self._folder / f"weights{self._rank}.pt"
            torch.save((dist.get_rank(), dist.get_world_size(), shards), file)
            self._journal.add(event="weights", rank=self._rank, file=str(file))


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor

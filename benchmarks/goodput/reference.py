"""The weights that one plain process ends with, with no fault and no pacing."""

import copy
import math
from collections.abc import Mapping

from torch import Tensor

from benchmarks.workloads.goodput.task import CONTEXT, Task, initialize
from benchmarks.workloads.model import batch, dataset


class Reference:
    def __init__(self, task: Task) -> None:
        data, model = dataset(CONTEXT), task.empty_model()
        optimizer = initialize(model)
        for step in range(task.steps):
            if step == task.steps - 1:
                self._before = copy.deepcopy(model.state_dict())
            model(batch(data, step, rank=0, world=1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        self._after = model.state_dict()

    def error(self, shard: int, shards: int, weights: Mapping[str, Tensor]) -> float:
        """A shard's distance from the right weights, over the distance of their last step.

        A step that is lost, repeated or wrong makes it about 1.
        """
        wrong = moved = 0.0
        for name, whole in self._after.items():
            right, before = whole.chunk(shards)[shard], self._before[name].chunk(shards)[shard]
            wrong += (weights[name] - right).square().sum().item()
            moved += (before - right).square().sum().item()
        return math.inf if math.isnan(wrong) else math.sqrt(wrong / moved)

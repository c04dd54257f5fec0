"""The script of the soak's jobs: `python -m tests.chaos.train LEVEL STEPS LOADER_WORKERS`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trimtab
from tests.chaos import training
from tests.chaos.board import Board
from tests.loops.elastic import faults, recipe
from tests.loops.elastic.scenario import note
from trimtab import protocol
from trimtab.pod.ipc import PLAN_VARIABLE

SAVE_EVERY = 4


class Trainee:
    def __init__(self, steps, loader_workers):
        self.steps, self.board, self.trail = steps, Board(Path()), training.Trail()
        self.model, self.optimizer, self.scheduler = training.build()
        self.state = {"lr": self.scheduler, "trail": self.trail}
        self.options = {
            "global_batch_size": recipe.BATCH,
            "shuffle": False,
            "state": self.state,
            "num_workers": loader_workers,
        }
        self.samples = []
        reach, layer = self.board.reach, self.model.layers[1]
        faults.mark_points(reach)
        training.mark_snapshots(reach)
        layer.register_forward_hook(lambda *_: reach("forward"))
        layer.weight.register_hook(lambda _: reach("backward"))
        self.optimizer.register_step_post_hook(lambda *_: reach("update"))
        reach("start")

    def begin(self, step):
        self.samples = []
        self.board.keep_pace(step)

    def loss(self, model, batch):
        """A sample counts as trained when a gradient flows from its loss."""
        loss, samples = model(batch), training.labelled(batch)
        loss.register_hook(lambda gradient: self.samples.extend(samples if gradient else ()))
        return loss

    def commit(self, step, plan, size):
        self.trail.steps.append([step, plan])
        note("commit", step=step, plan=plan, size=size, pod=os.environ[protocol.POD_VARIABLE])

    def update(self, step):
        """At the levels that have their own DDP."""
        plan = int(os.environ[PLAN_VARIABLE])
        note("samples", step=step, plan=plan, rank=dist.get_rank(), samples=self.samples)
        training.update(self.model, self.optimizer, self.scheduler)
        self.commit(step, plan, dist.get_world_size())

    def finish(self, weights):
        with open("result.pt", "wb") as file:
            self.board.reach("result")
            torch.save({"weights": weights, "trail": self.trail.steps}, file)

    def elastic(self):
        data = recipe.dataset()
        run = trimtab.join(
            self.model,
            self.optimizer,
            data,
            micro_batch_size=3,
            splits=recipe.SPLITS,
            **self.options,
        )
        for step in run.steps(self.steps):
            with step:
                self.begin(step.number)
                place = faults.where()
                plan, rank = place["plan"], place["rank"]
                for batch in step.micro_batches():
                    step.backward(self.loss(self.model, batch), weight=recipe.count_labels(batch))
                if any(rank == first for first, *_ in place["replicas"]):
                    note("samples", step=step.number, plan=plan, rank=rank, samples=self.samples)
                step.commit(max_grad_norm=recipe.MAX_NORM)
            if step.committed:
                self.commit(step.number, plan, place["size"])
                if step.number % SAVE_EVERY == 0:
                    run.checkpoint()
        weights = run.state_dict()
        if run.is_leader:
            self.finish(weights)

    def managed(self):
        wrapped = self._wrap()
        run = trimtab.manage(wrapped, self.optimizer, recipe.dataset(), **self.options)
        for step in run.steps(self.steps):
            self.begin(step.number)
            for batch in step.micro_batches(weigh=recipe.count_labels):
                step.scale(self.loss(wrapped, batch)).backward()
            self.update(step.number)
            if step.number % SAVE_EVERY == 0:
                run.checkpoint()
        self._unwrap()

    def script(self):
        """Nothing of Trimtab's. Like most scripts, it crashes if it cannot save."""
        parts = self.state | {"model": self.model, "optimizer": self.optimizer}
        wrapped, data, saved = self._wrap(), recipe.dataset(), Path("saved/checkpoint.pt")
        if saved.exists():
            self.board.reach("load")
            for name, state in torch.load(saved).items():
                parts[name].load_state_dict(state)
        rank, world = dist.get_rank(), dist.get_world_size()
        for step in range(len(self.trail.steps), self.steps):
            self.begin(step)
            whole = training.collate(data, recipe.indices(step))
            batch = training.collate(data, recipe.indices(step)[rank::world])
            share = recipe.count_labels(batch).item() / recipe.count_labels(whole).item()
            (self.loss(wrapped, batch) * share * world).backward()
            self.update(step)
            if step % SAVE_EVERY == 0 and rank == 0:
                with (draft := saved.with_suffix(".tmp")).open("wb") as file:
                    self.board.reach("save")
                    torch.save({name: each.state_dict() for name, each in parts.items()}, file)
                self.board.reach("seal")
                draft.replace(saved)
        self._unwrap()

    def _wrap(self):
        dist.init_process_group("gloo")
        self.group = dist.group.WORLD  # torch can deadlock if DDP is the last to hold it
        return DistributedDataParallel(self.model, find_unused_parameters=True)

    def _unwrap(self):
        if dist.get_rank() == 0:
            self.finish(self.model.state_dict())
        dist.destroy_process_group()


if __name__ == "__main__":
    level, *numbers = sys.argv[1:]
    getattr(Trainee(*map(int, numbers)), level)()

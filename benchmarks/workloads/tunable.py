"""Four jobs with their owners' settings: under the tuner, or taking turns at given settings."""

import hashlib
import itertools
import json
import random
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import trimtab
from benchmarks.journal import Journal
from benchmarks.workloads.elastic import train
from benchmarks.workloads.model import dataset, model_and_optimizer
from trimtab.protocol.tuning import Settings

BATCH = 32
_BLOCK = bytes(100_000)
_TURNS, _FINALISTS = 5, 2


@dataclass(frozen=True)
class Workload:
    """Also its own dataset."""

    latency: float = 0.0  # of each sample: simulated storage
    decoding: int = 0  # blocks hashed for each sample
    micro_batch_size: int = BATCH
    workers: int = 0
    texts = dataset()

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.latency:
            time.sleep(self.latency * random.uniform(0.5, 1.5))
        for _ in range(self.decoding):
            hashlib.md5(_BLOCK)
        return self.texts[index]


WORKLOADS = {
    "slow storage": Workload(latency=0.015),
    "heavy decoding": Workload(decoding=12),
    "small micro-batch": Workload(micro_batch_size=1),
    "well tuned": Workload(latency=0.001, workers=1),
}
GRID = list(itertools.product((0, 1, 2, 4, 8, 16), (4, 8, 16, 32)))  # workers, micro-batch size


def join(workload: Workload) -> tuple[trimtab.Run, torch.nn.Module]:
    model, optimizer = model_and_optimizer(width=112)
    options = {"micro_batch_size": workload.micro_batch_size, "num_workers": workload.workers}
    run = trimtab.join(
        model, optimizer, workload, global_batch_size=BATCH, independent_samples=True, **options
    )
    return run, model


def train_under_tuner(journal: Journal, workload: Workload, total: int) -> None:
    run, model = join(workload)
    journal.add()
    began = time.monotonic()
    for step in run.steps(total):
        train(step, model)
    journal.add(seconds=time.monotonic() - began)


def compare(journal: Journal, workload: Workload, tuned: Settings) -> None:
    """A rough pass over the grid picks finalists, since its own best would be partly luck."""
    run, model = join(workload)
    steps, session, revisions = run.steps(10**9), run._session, itertools.count(1)

    def time_step(settings: Settings, count: int) -> float:
        knobs = replace(session.knobs, settings=replace(settings, revision=next(revisions)))
        session.plan = replace(session.plan, knobs=knobs)
        # Long enough to begin, and to use up what was read ahead.
        workers = settings.loader_workers or 0
        for _ in range(3 + workers * (settings.micro_batch_size or BATCH) // BATCH):
            train(next(steps), model)
        began, count = time.monotonic(), max(count, workers)
        for _ in range(count):
            train(next(steps), model)
        return (time.monotonic() - began) / count

    grid = [Settings(loader_workers=n, micro_batch_size=size) for n, size in GRID]
    finalists = sorted(grid, key=lambda each: time_step(each, 6))[:_FINALISTS]
    turns = [
        [time_step(each, 12) for each in (Settings(), tuned, *finalists)] for _ in range(_TURNS)
    ]
    untouched, ours, *theirs = zip(*turns, strict=True)
    best = min(theirs, key=statistics.median)
    journal.add(untouched=untouched, tuned=ours, best=best, at=vars(finalists[theirs.index(best)]))


if __name__ == "__main__":
    folder, name, mode, value = sys.argv[1:]
    if mode == "train":
        train_under_tuner(Journal(Path(folder)), WORKLOADS[name], int(value))
    else:
        compare(Journal(Path(folder)), WORKLOADS[name], Settings(**json.loads(value)))

"""Trimtab's Elastic loop, for ever."""

import sys
from pathlib import Path

import trimtab
from benchmarks.journal import Journal
from benchmarks.workloads.faults import allow_hang
from benchmarks.workloads.model import GLOBAL_BATCH, dataset, model_and_optimizer


def train(step: trimtab.Step, model) -> int:
    """Returns this worker's samples."""
    samples = 0
    with step:
        for text in step.micro_batches():
            step.backward(model(text))
            samples += len(text)
        step.commit()
    return samples


def main(folder: Path) -> None:
    allow_hang()
    journal, (model, optimizer) = Journal(folder), model_and_optimizer()
    # One micro-batch at any size, as for the peers.
    sizes = {"global_batch_size": GLOBAL_BATCH, "micro_batch_size": GLOBAL_BATCH}
    for step in trimtab.join(model, optimizer, dataset(), **sizes).steps(10**9):
        samples = train(step, model)
        if step.committed:
            journal.add(step=step.number, world=GLOBAL_BATCH // samples)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

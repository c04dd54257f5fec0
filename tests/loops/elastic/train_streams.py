"""Train on a stream of the corpus in the current folder, which also has a `Scenario`."""

import sys
from pathlib import Path

import torch

import trimtab
from tests.loops import streams
from tests.loops.elastic import faults
from tests.loops.elastic.scenario import Scenario, note

BATCH, MICRO_BATCH = 200, 30


def main(name, workers=0, **options):
    scenario = Scenario.read()
    reach = faults.install(scenario.faults)
    model = streams.build()
    faults.await_admission(scenario.short_until)
    run = trimtab.join(
        model,
        streams.optimizer_of(model),
        streams.source(name, Path.cwd()),
        global_batch_size=BATCH,
        micro_batch_size=MICRO_BATCH,
        collate_fn=streams.collate,
        num_workers=int(workers),
        splits=[trimtab.Split("", ["0"], "2")],
        **options,
    )
    for step in run.steps(scenario.steps):
        with step:
            place = faults.where()
            for batch in step.micro_batches():
                reach("forward")
                step.backward(streams.loss_of(model, batch))
            step.commit()
        note("commit" if step.committed else "retry", step=step.number, **place)
        if step.committed:
            faults.await_full_size(scenario.short_until)
    weights = run.state_dict()
    if run.is_leader:
        torch.save(weights, "weights.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Useful samples a second through crashes, lost nodes and hangs: Trimtab, torchrun and torchft.

- `schedule`: the faults. `systems`: the commands. `race`: one system's run.
- `progress`: what a run lost. `reference`: the right weights. `plot`: the picture.
"""

import dataclasses
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch

from benchmarks import jobs
from benchmarks.figures import Figure
from benchmarks.goodput import plot, race, schedule, systems
from benchmarks.goodput.progress import Progress
from benchmarks.goodput.race import Result
from benchmarks.goodput.reference import Reference
from benchmarks.goodput.schedule import PERIOD, WARM_STEPS, Fault
from benchmarks.workloads.goodput.task import Task
from benchmarks.workloads.model import GLOBAL_BATCH

PLOT = jobs.ROOT / "docs/reference/goodput.svg"
SLOW_BYTES_PER_SECOND = 100e6
SLOW, LOCAL = "slowed storage", "local disk"
ENTRIES = {  # torchft uses no storage, so it runs once
    f"Trimtab, {SLOW}": (systems.trimtab, SLOW_BYTES_PER_SECOND),
    f"torchrun, {SLOW}": (systems.torchrun, SLOW_BYTES_PER_SECOND),
    "torchft": (systems.torchft, math.inf),
    f"Trimtab, {LOCAL}": (systems.trimtab, math.inf),
    f"torchrun, {LOCAL}": (systems.torchrun, math.inf),
}
_ROUNDING = -2  # the power of ten of a step's change, below which weights match


def measure() -> Iterator[Figure]:
    jobs.require_peers()
    faults = schedule.draw(rounds=int(os.environ.get("TRIMTAB_GOODPUT_ROUNDS", 1)))
    task = Task(steps=faults[-1].steps + PERIOD)
    print(f"  Devices are simulated, and so is the {SLOW}, of {SLOW_BYTES_PER_SECOND / 1e6} MB/s.")
    yield Figure("the state of all ranks", [task.state_bytes / 1e6], "MB")
    reference, runs = Reference(task), {}
    for name, (launch, bandwidth) in ENTRIES.items():
        own_task = dataclasses.replace(task, bytes_per_second=bandwidth)
        try:
            with jobs.scratch() as folder:
                result = race.run(launch, own_task, faults, folder)
                error = max(reference.error(*torch.load(file)) for file in result.weights)
        except TimeoutError as stall:  # the others' runs are still worth having
            yield Figure(f"{name}: {stall}. Runs finished", [0], at_least=1)
            continue
        runs[name] = result.progress
        PLOT.write_text(plot.draw(faults, runs), encoding="utf-8")
        yield from describe(name, result, faults)
        digits = math.log10(max(error, 1e-20))
        yield Figure(f"{name}: weights' error, log10 of a step", [digits], at_most=_ROUNDING)
    yield from compare(runs, faults)


def describe(name: str, result: Result, faults: Sequence[Fault]) -> Iterator[Figure]:
    progress, spans = result.progress, [(each.steps, each.steps + PERIOD) for each in faults]
    yield Figure(f"{name}: useful samples a second", [_rate(progress, faults)])
    for kind in schedule.KINDS:
        own = [n for n, fault in enumerate(faults) if fault.kind == kind]
        yield Figure(f"{name}: lost to a {kind}", [_lost(progress, faults, kind)], "s")
        waits = [progress.starts(*spans[n])[-1]["time"] - result.struck[n] for n in own]
        yield Figure(f"{name}:   from the fault to a step's start", waits, "s")
        yield Figure(f"{name}:   steps repeated", [progress.repeated(*spans[n]) for n in own])
    repeated = max(progress.repeated(*span) for span in spans)
    target = 1 if name.startswith("Trimtab") else None
    yield Figure(f"{name}: most steps repeated for a fault", [repeated], at_most=target)
    # More than one would be a false alarm, as on a machine that is too busy for the timeouts.
    starts = Counter((span, each["rank"]) for span in spans for each in progress.starts(*span))
    restarts = max(starts.values())
    yield Figure(f"{name}: most restarts for a fault", [restarts], at_most=1)
    calm = [progress.seconds(last - 1, last) for _, last in spans]
    yield Figure(f"{name}: a step, once recovered", calm, "s")
    yield Figure(f"{name}: read and written", [result.bytes_moved / 1e9], "GB")
    if result.save_seconds:
        yield (cost := Figure(f"{name}: blocked by a save", result.save_seconds, "s"))
        between = progress.seconds(WARM_STEPS, spans[-1][1]) / len(faults)
        best = math.sqrt(2 * cost.value * between)
        yield Figure(f"{name}: Young and Daly's interval", [best], "s")


def compare(runs: Mapping[str, Progress], faults: Sequence[Fault]) -> Iterator[Figure]:
    for storage in (SLOW, LOCAL):
        ours, torchrun = runs.get(f"Trimtab, {storage}"), runs.get(f"torchrun, {storage}")
        if ours and torchrun:
            kinds = schedule.CRASH, schedule.LOST_NODE
            ratio = _lost(ours, faults, *kinds) / _lost(torchrun, faults, *kinds)
            name = f"{storage}: lost to a crash or node, over torchrun's"
            yield Figure(name, [ratio], "x", at_most=1 / 3 if storage == SLOW else None)
        for peer, theirs in (("torchrun", torchrun), ("torchft", runs.get("torchft"))):
            if ours and theirs:
                ratio = _rate(ours, faults) / _rate(theirs, faults)
                yield Figure(f"{storage}: useful samples over {peer}'s", [ratio], "x", at_least=1)


def _rate(progress: Progress, faults: Sequence[Fault]) -> float:
    steps = len(faults) * PERIOD
    return steps * GLOBAL_BATCH / progress.seconds(WARM_STEPS, WARM_STEPS + steps)


def _lost(progress: Progress, faults: Sequence[Fault], *kinds: str) -> float:
    """The mean, from such a fault to the next of any kind, and so with the saves in between."""
    return statistics.fmean(
        progress.lost(each.steps, each.steps + PERIOD) for each in faults if each.kind in kinds
    )

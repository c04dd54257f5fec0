"""Real weights follow the unsharded loss across a reshard. It downloads the model."""

import sys
from collections.abc import Iterator

from benchmarks import jobs, resharding
from benchmarks.figures import Figure
from benchmarks.journal import Journal


def measure() -> Iterator[Figure]:
    with jobs.scratch() as folder:
        script = ["-m", "benchmarks.workloads.smollm2", folder]
        jobs.complete([sys.executable, *script, "plain"], folder)
        jobs.complete(jobs.trimtab_run([*script, "trimtab"], folder, **resharding.SPEC), folder)
        events = Journal(folder).read()
    plain = {each["step"]: each["plain"] for each in events if "plain" in each}
    ours = [each for each in events if "trimtab" in each]
    for widths in ("4+4", "4+3"):
        yield Figure(f"steps at {widths}", [sum(e["widths"] == widths for e in ours)], at_least=1)
    worst = max(abs(each["trimtab"] - plain[each["step"]]) for each in ours)
    yield Figure("the largest difference in loss, in millionths", [worst * 1e6], at_most=1000)

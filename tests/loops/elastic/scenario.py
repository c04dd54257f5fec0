"""What a test tells its workers, and what they write down for it: files in the job's folder."""

import dataclasses
import json
import os
from pathlib import Path

LEADER, ANYONE = "leader", "anyone"


@dataclasses.dataclass(frozen=True)
class Fault:
    """It fires once in a job. `faults` has the points and the actions."""

    point: str
    step: int | None = None  # the first in which it may fire; None for after the fault before it
    who: int | str = ANYONE  # or a rank in the group of the moment
    action: str = "kill"


@dataclasses.dataclass(frozen=True)
class Scenario:
    steps: int
    faults: tuple[Fault, ...] = ()
    break_after: int | None = None  # a step's number
    save_after: tuple[int, ...] = ()
    bug_in: int | None = None
    slow_rank: int | None = None
    short_until: int = 0  # lost workers come back only once so many steps are committed
    independent: bool = False  # the script says so of its samples
    turning: bool = False  # the settings change in every step, and no two workers hear the same
    gpu: bool = False  # else the CPU, whatever the machine has

    def write(self, folder):
        (folder / "scenario.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls):
        fields = json.loads(Path("scenario.json").read_text())
        return cls(**fields | {"faults": tuple(Fault(**each) for each in fields["faults"])})


def note(event, **facts):
    with open("journal", "ab", buffering=0) as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}).encode() + b"\n")


def journal(folder, *events):
    file = folder / "journal"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] in events]

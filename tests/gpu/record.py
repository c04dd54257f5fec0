"""The record of a run, which is rewritten at every change. As a command, describe the machine."""

import contextlib
import datetime
import importlib.metadata
import platform
import subprocess
import sys
import time
from collections import Counter

from tests.gpu.runner import NOT_RUN, PASSED


class Record:
    def __init__(self, file, machine, checks, began):
        self._file, self._machine, self._began = file, machine, began
        self._results = dict.fromkeys((check.name for check in checks), (NOT_RUN, None))
        self._write()

    @property
    def passed(self):
        return all(outcome == PASSED for outcome, _ in self._results.values())

    def add(self, name, outcome, seconds):
        self._results[name] = outcome, seconds
        self._write()

    def line(self, name):
        outcome, seconds = self._results[name]
        return f"{name:18}{outcome:10}{'' if seconds is None else f'{seconds:4.0f} s'}".rstrip()

    def __str__(self):
        passed = sum(outcome == PASSED for outcome, _ in self._results.values())
        total = f"{passed} of {len(self._results)} passed in {time.monotonic() - self._began:.0f} s"
        return "\n".join([self._machine, *map(self.line, self._results), "", total, ""])

    def _write(self):
        (partial := self._file.with_suffix(".partial")).write_text(str(self))
        partial.replace(self._file)


def describe_machine():
    try:
        import torch
    except ImportError as error:
        sys.exit(f"these checks need torch, and this Python has none: {error}")
    from trimtab import devices

    if not (gpus := devices.gpus()):
        sys.exit(f"these checks need a GPU, and torch {torch.__version__} finds none")
    names = Counter(devices.module(gpu).get_device_name(gpu) for gpu in gpus)
    cards = ", ".join(f"{count} x {name}" for name, count in names.items())
    if gpus[0].type == "cuda":
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    else:
        cards, driver, nccl = f"{cards}: SIMULATED, no GPU was used", "none", "simulated"
    facts = {"card": cards, "driver": driver, "NCCL": nccl, "torch": torch.__version__}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        facts["transformers"] = importlib.metadata.version("transformers")
    facts["Python"] = platform.python_version()
    facts["commit"] = _output("git", "describe", "--always", "--dirty")
    facts["date"] = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    return "".join(f"{name:18}{value}\n" for name, value in facts.items())


def _output(*command):
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return output.partition("\n")[0]


if __name__ == "__main__":
    description = describe_machine()
    with open(sys.argv[1], "w") as file:
        file.write(description)

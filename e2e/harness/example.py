"""The Elastic example as a job's script, and the same training in one process to hold it to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

STEPS = 80
_SCRIPT = Path(__file__).parents[2] / "workload/trimtab/examples/gpt_elastic.py"
_OPTIONS = (f"--steps={STEPS}", "--width=16", "--batch=7", "--dtype=float64", "--data=text")
_GATED = """
import os, runpy, time, trimtab

steps = trimtab.Run.steps

def gated(run, total):
    for step in steps(run, total):
        deadline = time.monotonic() + {seconds}
        while step.number >= 5 and not os.path.exists("go") and time.monotonic() < deadline:
            time.sleep(0.1)
        yield step

trimtab.Run.steps = gated
runpy.run_module("trimtab.examples.gpt_elastic", run_name="__main__")
"""


class Example:
    """Each step takes `seconds` longer until `hurry`, so that the test has time to do its harm."""

    command = ("python", "gated.py", *_OPTIONS, "--out=job.pt")

    def __init__(self, shared, seconds, prologue=""):
        self._shared = shared
        shutil.copy(_SCRIPT, shared / "text")
        (shared / "gated.py").write_text(prologue + _GATED.format(seconds=seconds))
        alone = [sys.executable, _SCRIPT, *_OPTIONS, "--out=alone.pt"]
        subprocess.run(alone, cwd=shared, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)

    def hurry(self):
        (self._shared / "go").touch()

    def assert_undisturbed_weights(self):
        actual, expected = (torch.load(self._shared / name) for name in ("job.pt", "alone.pt"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)

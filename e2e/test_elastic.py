"""The Elastic loop under real kubelets: it loses a node, then is drained, and loses no step."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from e2e.harness import Job

SCRIPT = Path(__file__).parents[1] / "workload/trimtab/examples/gpt_elastic.py"
STEPS = 60
OPTIONS = (f"--steps={STEPS}", "--width=16", "--batch=7", "--dtype=float64", "--data=text")

# The example, held at a gate in the middle of its run until the test has done its harm.
GATED = """
import os, runpy, sys, time, trimtab

steps = trimtab.Run.steps

def gated(run, total):
    for step in steps(run, total):
        deadline = time.monotonic() + 5
        while step.number >= 5 and not os.path.exists("go") and time.monotonic() < deadline:
            time.sleep(0.1)
        yield step

trimtab.Run.steps = gated
runpy.run_module("trimtab.examples.gpt_elastic", run_name="__main__")
"""

pytestmark = pytest.mark.usefixtures("operator")


def test_a_dead_node_and_a_drain_lose_no_step(cluster, namespace):
    shared = namespace.shared
    shutil.copy(SCRIPT, shared / "text")
    (shared / "gated.py").write_text(GATED)
    alone = [sys.executable, SCRIPT, *OPTIONS, "--out=alone.pt"]
    subprocess.run(alone, cwd=shared, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)

    arguments = ("python", "gated.py", *OPTIONS, "--out=job.pt")
    template = namespace.pod_template(*arguments, env={"OMP_NUM_THREADS": "1"})
    checkpoint = {"path": "/shared/checkpoints", "interval": "1h"}
    job = Job(
        namespace, "gpt", template, nodes=3, minNodes=2, processesPerNode=1, checkpoint=checkpoint
    )
    first = job.wait_for("to take steps", lambda status: status.get("step", 0) > 0)
    assert first["level"] == "Elastic"

    def trains_without(pod, size):
        def accept(status):
            running = status["phase"] == "Running" and status["decisions"][-1]["action"] == "Start"
            return running and pod not in status["pods"] and status["plan"]["size"] == size

        return job.wait_for(f"to train on {size} pods without {pod}", accept)

    cluster.kill_node(job.nodes()[0])  # the leader's, which hosts the store too
    regrown = trains_without(first["pods"][0], 3)
    assert "checkpoint" not in regrown, "its state came from living peers"

    namespace.kubectl("annotate", "tj", "gpt", "trimtab.dev/checkpoint=now")
    job.wait_for("to answer", lambda status: status.get("checkpoint", {}).get("answered") == 1)

    drained, node = regrown["pods"][0], job.nodes()[0]
    selector = f"--pod-selector=trimtab.dev/job-uid={job.uid}"
    cluster.kubectl("drain", node, "--delete-emptydir-data", selector)
    trains_without(drained, 2)
    (shared / "go").touch()

    status = job.wait_for_phase("Succeeded")
    assert (status["restarts"], status["retries"], status["interruptions"]) == (0, 0, 1)
    assert (status["step"], status["checkpoint"]["step"]) == (STEPS, STEPS)
    assert job.remedies()[0] == ("Regroup", "NodeSilent")
    for pod in status["pods"][:2]:
        assert len(re.findall("has joined", job.log(pod))) == 1
    expected = torch.load(shared / "alone.pt")
    torch.testing.assert_close(torch.load(shared / "job.pt"), expected, rtol=0, atol=1e-9)

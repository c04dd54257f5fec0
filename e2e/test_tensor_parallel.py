"""One GPU's fault narrows its replica and its repair widens it, in the same pods and processes."""

import json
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
STEPS = 80
OPTIONS = (f"--steps={STEPS}", "--width=16", "--batch=7", "--dtype=float64", "--data=text")
ECC = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL"

# The example, on its node's simulated GPUs, and slowed down until the test has done its harm.
GATED = """
import json, os, runpy, time, trimtab

os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(json.load(open("gpus.json"))[os.environ["NODE"]])
steps = trimtab.Run.steps

def gated(run, total):
    for step in steps(run, total):
        deadline = time.monotonic() + 3
        while step.number >= 5 and not os.path.exists("go") and time.monotonic() < deadline:
            time.sleep(0.1)
        yield step

trimtab.Run.steps = gated
runpy.run_module("trimtab.examples.gpt_elastic", run_name="__main__")
"""

pytestmark = pytest.mark.usefixtures("operator")


def train_at(job, *widths):
    """Wait until replicas of these widths have committed a step."""

    def formed(status):
        settled = status["phase"] == "Running" and status["decisions"][-1]["action"] == "Start"
        return settled and status["plan"].get("group", {}).get("widths") == list(widths)

    step = job.wait_for(f"to have the widths {widths}", formed).get("step", 0)
    return job.wait_for("to take steps", lambda status: status.get("step", 0) > step + 1)


def test_a_faulty_gpu_narrows_its_replica_and_its_repair_widens_it(cluster, namespace):
    shared = namespace.shared
    shutil.copy(SCRIPT, shared / "text")
    (shared / "gated.py").write_text(GATED)
    gpus = {node: [each.gpu_uuid(0), each.gpu_uuid(1)] for node, each in cluster.exporters.items()}
    (shared / "gpus.json").write_text(json.dumps(gpus))
    alone = [sys.executable, SCRIPT, *OPTIONS, "--out=alone.pt"]
    subprocess.run(alone, cwd=shared, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)

    template = namespace.pod_template("python", "gated.py", *OPTIONS, "--out=job.pt")
    node_name = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    template["spec"]["containers"][0]["env"].append(node_name)
    parallel = {"size": 2, "minSize": 1}
    job = Job(namespace, "gpt", template, nodes=2, processesPerNode=2, tensorParallel=parallel)
    pods, node = train_at(job, 2, 2)["pods"], job.nodes()[1]

    cluster.exporters[node].set(ECC, 1, gpu=1)
    (benched,) = train_at(job, 2, 1)["benchedGpus"]
    assert (benched["pod"], benched["localRank"]) == (pods[1], 1)
    assert gpus[node][1] in benched["message"]
    assert cluster.cordoned() == [node]

    cluster.exporters[node].set(ECC, 0, gpu=1)
    assert not train_at(job, 2, 2)["benchedGpus"]
    (shared / "go").touch()

    status = job.wait_for_phase("Succeeded")
    assert (status["pods"], status["podsNamed"]) == (pods, 2)
    assert (status["restarts"], status["retries"], status["step"]) == (0, 0, STEPS)
    assert job.remedies() == [
        ("Reshard", "GpuFaulty"),
        ("ReleaseGpu", "GpuRepaired"),
        ("Reshard", "WorkersReady"),
    ]
    for pod in pods:
        assert len(re.findall("has joined", job.log(pod))) == 2
    expected = torch.load(shared / "alone.pt")
    torch.testing.assert_close(torch.load(shared / "job.pt"), expected, rtol=0, atol=1e-9)

"""The Llama example, from its own manifest."""

import re
from pathlib import Path

import pytest
import torch
import yaml

from tests.local.runs import Run
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

ROOT = Path(__file__).parents[2]


def test_it_learns_through_a_kill_and_leaves_a_whole_model(tmp_path):
    spec = yaml.safe_load((ROOT / "examples/llama.yaml").read_text())["spec"]
    python, script, *options = spec.pop("template")["spec"]["containers"][0]["command"]
    command = [python, ROOT / script, *options, "--steps=20", "--width=32", "--length=32"]
    with Run(tmp_path, command, env={"CUDA_VISIBLE_DEVICES": ""}, **spec) as job:
        job.wait_for_output(r"step 0 loss")
        victim = job.worker(3)
        job.wait_for_output(r"step 4 loss")
        victim.kill()
        status = job.wait()
    assert (status.phase, status.restarts, status.snapshots.resumes) == (Phase.SUCCEEDED, 1, 1)
    losses = [float(each) for each in re.findall(r"step \d+ loss (\S+)", job.output)]
    assert losses[-1] < losses[0] - 0.5
    weights = torch.load(tmp_path / "runs/llama/model/pytorch_model.bin")
    assert weights["lm_head.weight"].shape == (256, 32)

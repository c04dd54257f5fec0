"""A script stands in for the Python that counts the GPUs."""

import pytest

from trimtab_operator.api.spec import Spec
from trimtab_operator.cli.commands import demo
from trimtab_operator.cli.output import CliError
from trimtab_operator.local import gpus, pod


def spec(**fields):
    container = {"name": "trainer", "command": ["python", "train.py"]}
    return Spec(nodes=2, template={"spec": {"containers": [container]}}, **fields)


@pytest.fixture
def shares(tmp_path, monkeypatch):
    def make(count, environment=(), **fields):
        (python := tmp_path / "python").write_text(f"#!/bin/sh\necho a warning; echo {count}")
        python.chmod(0o755)
        monkeypatch.setattr(gpus, "_DRIVERS", [python])
        monkeypatch.setattr(gpus.agent_launch, "interpreter", lambda _: str(python))
        return gpus.GpuShares(spec(**fields), dict(environment))

    return make


def test_pods_start_at_different_gpus_and_a_successor_takes_the_free_ones(shares):
    four = shares(4, processes_per_node=2)
    assert four.assign("a", set()) == {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    assert four.assign("b", {"a"}) == {"CUDA_VISIBLE_DEVICES": "2,3,0,1"}
    assert four.assign("c", {"b"}) == {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.mark.parametrize(
    ("count", "given", "second"),
    [
        (2, {"CUDA_VISIBLE_DEVICES": "5,GPU-a"}, {"CUDA_VISIBLE_DEVICES": "GPU-a,5"}),
        (2, {"HIP_VISIBLE_DEVICES": "1,3"}, {"HIP_VISIBLE_DEVICES": "3,1"}),
        (1, {}, {"CUDA_VISIBLE_DEVICES": "0"}),
        (2, {"CUDA_VISIBLE_DEVICES": ""}, {}),
        ("no torch", {}, {}),
    ],
)
def test_only_the_gpus_that_the_user_allows_are_shared(shares, count, given, second):
    made = shares(count, given)
    made.assign("a", set())
    assert made.assign("b", {"a"}) == second


def test_nccl_takes_each_pod_for_a_host_so_that_they_can_share_a_gpu():
    assert [pod.environment(spec(), name)["NCCL_HOSTID"] for name in "ab"] == ["a", "b"]


def test_a_demo_on_gpus_needs_one(monkeypatch):
    monkeypatch.setattr(gpus, "count", lambda python, environment: 0)
    with pytest.raises(CliError, match="torch sees no GPU"):
        demo.demo(gpu=True)

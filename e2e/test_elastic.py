"""The Elastic loop under real kubelets: it loses a node, then is drained, and loses no step."""

import re

import pytest

from e2e.harness import Job
from e2e.harness.example import STEPS, Example
from e2e.harness.job import has_started

pytestmark = pytest.mark.usefixtures("operator")


def test_a_dead_node_and_a_drain_lose_no_step(cluster, namespace):
    example = Example(namespace.shared, seconds=5)
    template = namespace.pod_template(*example.command, env={"OMP_NUM_THREADS": "1"})
    checkpoint = {"path": "/shared/checkpoints", "interval": "1h"}
    job = Job(
        namespace, "gpt", template, nodes=3, minNodes=2, processesPerNode=1, checkpoint=checkpoint
    )
    first = job.wait_for("to take steps", lambda status: status.get("step", 0) > 0)
    assert first["level"] == "Elastic"

    def trains_without(pod, size):
        def accept(status):
            running = has_started(status)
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
    example.hurry()

    status = job.wait_for_phase("Succeeded")
    assert (status["restarts"], status["retries"], status["interruptions"]) == (0, 0, 1)
    assert (status["step"], status["checkpoint"]["step"]) == (STEPS, STEPS)
    assert job.remedies()[0] == ("Regroup", "NodeSilent")
    for pod in status["pods"][:2]:
        assert len(re.findall("has joined", job.log(pod))) == 1
    example.assert_undisturbed_weights()

"""The power boost's two ends under real kubelets and RBAC. The nodes have no GPU to change."""

import json

import pytest

from e2e.harness import Release, wait_until

ANNOTATION = "trimtab.dev/power-boost"


@pytest.fixture
def node(cluster, namespace):
    """One with a request from a job that does not exist."""
    job = {"namespace": namespace.name, "name": "gpt", "uid": "gone"}
    request = {"job": job, "pods": ["gone"], "container": "trainer", "boost": ["GPU-1"], "keep": []}
    text = json.dumps({"version": 1, "expires": "2999-01-01T00:00:00Z", "jobs": [request]})
    cluster.kubectl("annotate", "node", cluster.nodes[0], f"{ANNOTATION}={text}", "--overwrite")
    yield cluster.nodes[0]
    cluster.kubectl("annotate", "node", cluster.nodes[0], f"{ANNOTATION}-")


def test_the_daemon_reads_its_node_and_tells_the_job_why_it_does_nothing(cluster, namespace, node):
    level = "pod-security.kubernetes.io/enforce=privileged"
    cluster.kubectl("label", "namespace", namespace.name, level, "--overwrite")
    values = {
        "crds": {"install": False},
        "image": {"tag": "absent", "pullPolicy": "Never"},  # so that no second operator runs
        "powerBoost": {
            "enabled": True,
            "image": "localhost/trimtab:e2e",
            "nodeSelector": {"kubernetes.io/hostname": node},
        },
    }
    release = Release(namespace, f"trimtab-{namespace.name}", values)
    try:
        release.install()
        about_the_job = "--field-selector=involvedObject.kind=TrainingJob"
        (event,) = wait_until("an Event", lambda: namespace.items("events", about_the_job))
    finally:
        release.uninstall()
    assert (event["reason"], event["type"]) == ("PowerBoostFailed", "Warning")
    assert event["message"].startswith(f"On node {node}:")


def test_the_operator_removes_a_request_that_no_job_makes(cluster, operator, node):
    try:
        operator.install("--set=powerBoost.enabled=true,powerBoost.nodeSelector.no=node")
        wait_until(
            "the annotation to go",
            lambda: cluster.get("node", node)["metadata"].get("annotations", {}),
            lambda annotations: ANNOTATION not in annotations,
        )
    finally:
        operator.install()
        operator.wait_until_ready()

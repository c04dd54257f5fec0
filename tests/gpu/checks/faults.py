"""Elastic jobs under `trimtab run` lose workers to real signals, and lose no step.

`Job.succeed` holds each loss, gradient norm and weight to one plain process's. The `STANDIN`
variables choose what a simulated NCCL does, and a real one ignores them.
"""

from tests.loops.elastic.jobs import PATIENT, Job, sizes, widths
from tests.loops.elastic.scenario import LEADER, Fault, Scenario


def reasons(status):
    return {decision.reason for decision in status.decisions}


def test_kill_and_stop(tmp_path):
    """The survivors are inside a collective that never ends."""
    faults = Fault("reduce", 1, LEADER), Fault("backward", 4, 1, "stop")
    scenario = Scenario(7, faults, gpu=True)
    with Job(tmp_path, scenario, processesPerNode=3, remediation=PATIENT) as job:
        status = job.succeed()
    assert {"WorkerKilled", "WorkerStopped"} <= reasons(status)
    assert 2 in sizes(job) and sizes(job)[-1] == 3


def test_kill_and_stop_with_tensor_parallelism(tmp_path, monkeypatch):
    """Both replicas narrow, and widen again. Each fault leaves kernels on two communicators."""
    monkeypatch.setenv("STANDIN_PEER_ABORT", "untouched")
    faults = Fault("forward", 1, 3), Fault("backward", 3, 0, "stop")
    spec = {"nodes": 2, "processesPerNode": 2, "tensorParallel": {"size": 2, "minSize": 1}}
    scenario = Scenario(9, faults, short_until=5, gpu=True)
    with Job(tmp_path, scenario, remediation=PATIENT, **spec) as job:
        status = job.succeed()
    assert {"WorkerKilled", "WorkerStopped"} <= reasons(status)
    assert widths(job)[:3] == ["2+2", "2+1", "1+1"] and widths(job)[-1] == "2+2"


def test_donor(tmp_path, monkeypatch):
    """A donor dies in mid-send. Then a worker aborts alone, so its peers may read stale bytes."""
    monkeypatch.setenv("STANDIN_PEER_ABORT", "replay")
    faults = (
        Fault("forward", 1, 2),
        Fault("donate"),
        Fault("send", action="miss"),
        Fault("vote", 6, 1, "miss"),
    )
    scenario = Scenario(8, faults, gpu=True)
    with Job(tmp_path, scenario, processesPerNode=3, remediation=PATIENT) as job:
        job.succeed()
    assert sizes(job)[-1] == 3


def test_kill_during_set_up(tmp_path):
    """Before the communicator is made, and before its first collective. One worker outlives all."""
    faults = Fault("mesh", 0, 1), Fault("forward", 2, 1), Fault("connect", who=1)
    with Job(tmp_path, Scenario(4, faults, gpu=True), nodes=2, remediation=PATIENT) as job:
        job.succeed()
    assert len({entry["pid"] for entry in job.journal("commit") if entry["rank"] == 0}) == 1

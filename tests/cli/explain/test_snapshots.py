"""What `explain`, `status`, the report and the metrics say of a job's snapshots."""

from tests.policy.snapshot_world import GIB, Snapshotting
from trimtab_operator.cli.explain import advice, snapshots
from trimtab_operator.cli.explain.explanation import explain_job
from trimtab_operator.cli.report import history, summary
from trimtab_operator.cli.view import JobView
from trimtab_operator.kube.metrics import jobs


def told(world):
    explanation = explain_job(JobView(world.job, {}), world.now)
    *_, figure = summary.figures(world.status, history.ChartHistory([], []))
    metrics = [each.read(world.job) for each in jobs.METRICS if "snapshot" in each.name]
    return explanation, (figure.value, figure.note), metrics


def test_a_job_that_resumed_from_memory_is_not_told_to_save_more_often():
    world = Snapshotting().train(3)
    world.crash(0)
    explanation, figure, metrics = told(world.train(1))
    assert "It takes a snapshot every step, and holds step 4 in memory and on another node." in (
        explanation.state
    )
    assert (
        explanation.decisions[-1]["sentence"]
        == "Loaded a snapshot: resumed from step 3, in memory."
    )
    assert [
        each for each in explanation.advice if each.startswith("It has no checkpoint, so a sus")
    ]
    assert advice.for_lost_time(world.job, "redone_work") is None
    assert snapshots.summarize(world.job) == (
        "step 4; every step, up to 4 GiB in a pod; mirrored; 1 resume from memory"
    )
    assert (figure, metrics) == (("every step", "mirrored; 1 resume from memory"), [4, 0])


def test_a_job_that_lacks_memory_is_told_how_much():
    world = Snapshotting()
    world.lacking = {0: GIB // 4}
    explanation, figure, metrics = told(world.train(2))
    lack = (
        f"pod {world.members[0]} on node0 lacks 256 MiB of memory; raise the training container's "
        "memory limit by that much, or use more pods"
    )
    assert f"It has no snapshots: {lack}." in explanation.state
    assert snapshots.summarize(world.job) == f"none: {lack}"
    assert (figure, metrics) == (("none", lack), [None, GIB // 4])

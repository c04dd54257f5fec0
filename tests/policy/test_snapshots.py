"""Snapshots in memory: what pods are told, what status says, and which pods a restart keeps."""

from tests.policy.world import running
from trimtab.protocol.snapshots import SnapshotKnobs
from trimtab_operator.policy.snapshot import NodeView


def test_the_mode_changes_while_the_job_runs():
    world = running()
    assert world.plan.knobs.snapshots == SnapshotKnobs(enabled=True)
    pods, number = world.members, world.plan.number
    for mode, knobs in [("EveryStep", SnapshotKnobs(True, True)), ("Off", SnapshotKnobs())]:
        world.edit(remediation={"snapshots": mode})
        assert world.settle().plan.knobs.snapshots == knobs
    assert (world.members, world.plan.number) == (pods, number)


def test_pods_learn_at_once_that_their_node_is_faulty_and_that_it_is_repaired():
    world = running(remediation={"mode": "Recommend"})
    pod, number = world.members[1], world.plan.number
    for node, faulty in [(NodeView(fault="ECC errors"), (pod,)), (NodeView(), ())]:
        revision = world.plan.knobs.revision
        world.nodes[world.node_of(pod)] = node
        world.decide()
        assert world.plan.knobs.snapshots.faulty == faulty
        assert world.plan.knobs.revision > revision and world.plan.number == number

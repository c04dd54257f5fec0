from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policy.elastic_world import training
from tests.policy.queue_world import QueueWorld
from tests.policy.world import DELETED, running
from tests.seeded import fuzzing
from trimtab.protocol import BrokenGroup, Cause, Pace, Saves, Stage, State
from trimtab.protocol.capabilities import Capabilities, Level
from trimtab_operator.api.job import CHECKPOINT_ANNOTATION
from trimtab_operator.policy.snapshot import NodeView


def abandons(world, old):
    return world.plan.group.abandon == old.number


def test_survivors_go_on_at_once_and_the_job_grows_back():
    world = training(minNodes=2)
    old, (first, *others) = world.plan, world.members
    world.kill(first)
    world.step()
    assert abandons(world, old)
    assert (world.members, world.plan.store_host) == (others, f"ip-{others[0]}")
    assert world.settle().status.phase == "Running"
    shrunk = world.plan
    world.respawn(first)
    assert world.settle().members == [*others, first]
    assert not abandons(world, shrunk)
    assert (world.status.restarts, world.status.retries, len(world.created)) == (0, 0, 3)


def test_a_pod_trains_on_without_one_of_its_workers():
    world = training(processes=2)
    pod = world.members[1]
    world.kill(pod, 1)
    assert world.settle().plan.group.absent == (3,)
    assert not world.plan.group.paused
    world.respawn(pod, 1)
    assert len(world.settle().slots) == 6


def test_below_min_nodes_the_survivors_hold_their_state():
    world = training()
    pod = world.members[2]
    world.kill(pod)
    assert world.settle().plan.group.paused
    assert world.status.condition("Running").reason == "WaitingForCapacity"
    world.respawn(pod)
    assert not world.settle().plan.group.paused
    assert (world.status.phase, world.status.restarts) == ("Running", 0)


def test_a_spare_joins_in_the_same_plan():
    world = training(spares=1)
    first, second, third, spare = world.status.pods
    world.kill(second)
    world.step()
    assert (world.members, world.plan.group.paused) == ([first, third, spare], False)


def test_a_worker_that_was_respawned_unseen_is_not_taken_for_its_predecessor():
    world = training()
    old, pod = world.plan, world.members[0]
    world.kill(pod)
    world.respawn(pod)
    world.settle()
    assert abandons(world, old)
    assert len(world.slots) == 3


def test_a_new_operator_waits_to_hear_from_every_member():
    world = training(minNodes=1)
    old, (first, second, _) = world.plan, world.members
    world.kill(first)
    report = world.reports.pop(second)
    world.decide()
    assert world.plan.number == old.number
    world.reports[second] = report
    world.decide()
    assert second in world.members
    assert abandons(world, old)


def test_with_no_survivor_the_job_restarts():
    world = training(minNodes=1)
    for pod in world.members:
        world.kill(pod)
    assert world.settle().settle().status.restarts == 1
    assert len(world.slots) == 3


def test_failures_with_no_new_step_lead_to_a_restart_and_then_to_the_end():
    world = training(minNodes=1)
    restarts = []
    while world.status.phase != "Failed":
        assert len(restarts) < 10
        pod = world.members[0]
        world.train(0)
        world.kill(pod, cause=Cause.ERROR)
        world.step()
        if world.plan.group:
            world.respawn(pod)
        world.wait(10)
        restarts.append(world.status.restarts)
    assert restarts == [0, 0, 0, 1, 1]
    assert world.status.last_failure.traceback == "its traceback"


def test_a_slot_that_keeps_crashing_costs_its_pod():
    world = training(processes=2)
    pod = world.members[0]
    node = world.node_of(pod)
    world.kill(pod, 1, Cause.DEVICE, crashes=3)
    assert pod not in world.settle().status.pods
    assert world.created[-1].disfavored_nodes == (node,)
    assert (len(world.settle().slots), world.status.restarts) == (6, 0)


def test_new_pods_do_not_wait_for_ever_for_a_paused_pod_that_is_silent():
    world = training(nodes=2)
    gone, last = world.members
    world.update(gone, termination=DELETED, exited=True)
    world.silence(last)
    world.wait(29)
    assert world.members == [last]
    world.wait(3)
    assert (world.status.phase, len(world.members)) == ("Running", 2)
    assert last not in world.members


def test_a_dead_node():
    world = training(minNodes=2, capacity=3)
    dead = world.members[0]
    world.silence(dead)
    world.wait(5)
    assert dead in world.members, "nobody is waiting for it"
    world.everyone(pace=Pace.STUCK)
    assert dead not in world.settle().members
    assert (world.status.phase, world.status.restarts, world.status.retries) == ("Running", 0, 0)


@pytest.mark.parametrize(
    ("paces", "mode", "left"),
    [
        ((Pace.LATE, Pace.WAITING, Pace.FINE), "Auto", 2),
        ((Pace.LATE, Pace.WAITING, Pace.FINE), "Recommend", 3),
        ((Pace.LATE, Pace.LATE, Pace.LATE), "Auto", 3),  # all are compiling
        ((Pace.FINE, Pace.STUCK, Pace.STUCK), "Auto", 3),  # one is evaluating
    ],
)
def test_a_late_worker_is_dropped_only_when_others_wait_for_it(paces, mode, left):
    world = training(minNodes=1, remediation={"mode": mode})
    old, pods = world.plan, world.members
    for pod, pace in zip(pods, paces, strict=True):
        world.worker(pod, pace=pace)
    world.decide()
    assert world.members == pods[-left:]
    assert (world.plan.number == old.number) == (left == 3)


@pytest.mark.parametrize(
    ("others", "deliberate", "age", "reason", "counted"),
    [
        (Pace.WAITING, False, 0, "ConnectionLost", True),  # NCCL tells them nothing
        (Pace.STUCK, False, 0, "ConnectionLost", True),
        (Pace.FINE, True, 0, "StepRedone", False),
        (Pace.FINE, False, 0, None, False),  # their node may have died just now
        (Pace.WAITING, True, 1, None, False),
    ],
)
def test_a_group_that_one_worker_has_lost_is_formed_again(others, deliberate, age, reason, counted):
    world = training()
    old, pod = world.plan, world.members[0]
    world.everyone(pace=others)
    world.worker(pod, pace=Pace.STUCK)
    world.report(pod, broken_group=BrokenGroup(old.number - age, "no interface eth9", deliberate))
    world.decide()
    assert (world.plan.number > old.number) == bool(reason)
    assert bool(world.status.last_failure) == counted
    if reason:
        decision = world.status.decisions[-1]
        assert abandons(world, old) and decision.reason == reason
        assert "no interface eth9" in decision.message


@pytest.mark.parametrize(("cut_off", "lost"), [([2], 2), ([1, 2], 0)])
def test_a_partition_between_workers_costs_the_smaller_side(cut_off, lost):
    world = training(minNodes=1)
    old, pods = world.plan, world.members
    world.everyone(pace=Pace.STUCK)
    world.step()
    assert (world.members, abandons(world, old)) == (pods, True)
    world.everyone(pace=Pace.WAITING)
    for index in cut_off:
        world.worker(pods[index], stage=Stage.REACHING, pace=Pace.LATE)
    world.decide()
    assert set(pods) - set(world.status.pods) == {pods[lost]}


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("cause", ["cordon", "drain"])
def test_a_planned_move_never_breaks_the_group_or_drops_the_last_copy(nodes, cause):
    world = training(nodes=nodes)
    pod = world.members[0]
    world.nodes[world.node_of(pod)] = NodeView(cordoned=True)
    if cause == "drain":
        world.held.add(pod)  # in its grace period
        world.delete(pod)
    for _ in range(12):
        holders = {each for each in world.members if world.reports[each].workers[0].group}
        world.step()
        assert holders & set(world.members)
        assert (world.plan.group.abandon, world.plan.group.paused) == (0, False)
    assert pod not in world.status.pods
    assert len(world.status.pods) == len(world.members) == nodes


def test_a_cordoned_pod_trains_on_while_it_has_no_successor():
    world = training(capacity=3, minNodes=1)
    old = world.plan
    world.nodes[world.node_of(world.members[0])] = NodeView(cordoned=True)
    world.wait(1000, stride=10)
    assert world.plan == old


def test_a_faulty_node_is_dropped_at_once_and_donates_nothing():
    world = training(minNodes=2)
    old, pod = world.plan, world.members[0]
    world.nodes[world.node_of(pod)] = NodeView(fault="ECC", cordoned=True)
    world.step()
    assert abandons(world, old)
    assert pod not in world.members


def test_workers_are_released_when_the_script_has_ended_on_all():
    world = training(spares=1)
    for pod in world.members:
        assert not world.settle().plan.group.released
        world.worker(pod, stage=Stage.DONE)
    assert world.settle().plan.group.released
    for pod in world.members:
        world.report(pod, state=State.SUCCEEDED)
    world.decide()
    assert (world.status.phase, world.status.step) == ("Succeeded", 10)


def test_a_leader_that_dies_after_the_last_step_is_waited_for():
    world = training(minNodes=1)
    leader = world.members[0]
    world.everyone(stage=Stage.DONE)
    world.kill(leader)
    assert not world.settle().plan.group.released
    world.respawn(leader)
    assert not world.settle().plan.group.released
    world.worker(leader, stage=Stage.DONE)
    assert world.settle().plan.group.released


def test_writes_do_not_grow_with_the_step_rate():
    world = training()
    stored = set()
    for _ in range(100):
        world.now -= 2.7
        world.train(1)
        stored.add(world.settle().status.step)
    assert 2 <= len(stored) <= 4


@pytest.mark.parametrize("who", ["member", "spare"])
def test_a_pod_with_another_number_of_workers_is_replaced(who):
    world = training(processes=2, minNodes=2, spares=1)
    pod = world.status.pods[0 if who == "member" else 3]
    world.report(pod, workers=world.reports[pod].workers * 2)
    world.kill(world.members[1], 0)
    world.wait(61)
    assert pod not in world.status.pods
    assert world.plan.group.processes == 2


def test_changing_news_of_checkpoints_cannot_flood_the_status():
    world = training(checkpoint={"path": "/c"})
    writes, events = 0, 0
    for number in range(600):
        world.now += 0.1
        before = world.status
        saves = Saves(number, f"/c/{number}", problem=f"p{number}", skipped=f"s{number}")
        world.report(world.members[0], saves=saves)
        world.decide()
        writes += world.status != before
        events += len(world.status.decisions_since(before))
    assert (writes <= 15, events) == (True, 1)
    world.edit(suspend=True)
    world.decide()
    world.report(next(iter(world.pods)), saves=Saves(1000, "/c/last"))
    world.decide()
    assert world.status.checkpoint.path == "/c/last"


def test_one_worker_is_not_plural():
    world = training(nodes=2, minNodes=1)
    world.kill(world.members[0])
    world.settle()
    messages = [each.message for each in (*world.status.decisions, *world.status.conditions)]
    assert any(each.endswith("1 worker") for each in messages)
    assert not any("1 workers" in each or "1 pods" in each for each in messages)


def test_a_checkpoint_request_is_a_knob_until_it_is_answered():
    world = training(checkpoint={"path": "/c", "interval": "2m"})
    old = world.plan
    world.job.metadata.annotations[CHECKPOINT_ANNOTATION] = "now"
    asked = world.settle().plan.knobs
    assert (asked.checkpoint_request, asked.checkpoint_interval) == (1, 120)
    world.report(world.members[0], saves=Saves(problem="No space left on device"))
    assert world.settle().status.condition("Checkpointed").reason == "SaveFailed"
    world.report(world.members[0], saves=Saves(12, "/c/12", request=1))
    answered = world.settle().plan.knobs
    assert (answered.checkpoint_request, world.status.checkpoint.step) == (0, 12)
    assert old.knobs.revision < asked.revision < answered.revision
    assert world.plan.number == old.number


@pytest.mark.parametrize(("level", "size"), [(Level.SCRIPT, 0), (Level.MANAGED, 2)])
def test_only_a_job_with_our_loader_changes_its_size(level, size):
    world = running(capacity=3, minNodes=2, checkpoint={"path": "/c"})
    for pod in world.members:
        world.report(pod, level=level, step=5)
    node = world.node_of(world.settle().members[0])
    world.nodes[node] = NodeView(cordoned=True)
    world.delete(world.members[0])
    assert len(world.settle().members) == size
    for pod in world.members:
        world.report(pod, level=level, step=9)
    world.nodes[node] = NodeView()
    assert len(world.settle().settle().members) == 3


@pytest.mark.parametrize(("late_by", "size"), [(50, 0), (70, 2)])
def test_time_in_a_queue_uses_up_no_patience_with_a_slow_pod(late_by, size):
    world = QueueWorld(minNodes=2, checkpoint={"path": "/c"}).settle().settle()
    for pod in world.members:
        world.report(pod, level=Level.MANAGED, step=5)
    world.settle().preempt()
    world.step()
    world.now += 1  # so that the new pods are younger than the Plan that stopped the old
    world.settle().now += 600
    world.quota = 8
    world.step()
    del world.reports[world.status.pods[-1]]  # it is still pulling its image
    world.now += late_by
    assert len(world.settle().members) == size


EVENTS = [
    "reconcile",
    "reconcile",
    "lost reconcile",
    "kill",
    "respawn",
    "delete",
    "vanish",
    "cordon",
    "toggle",
]


@fuzzing(60)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 7)), max_size=30))
def test_any_history_ends_at_full_size(history):
    world = training(processes=2, minNodes=2, spares=1, remediation={"maxRetries": 1000})

    for event, index in history:
        pod = world.members[index % len(world.members)] if world.members else None
        if event in ("reconcile", "lost reconcile"):
            (world.step if event == "reconcile" else world.decide)()
            assert len(set(world.status.pods)) == len(world.status.pods)
        elif event == "toggle":
            world.edit(suspend=not world.job.spec.suspend)
        elif event == "respawn":
            world.respawn_all()
        elif event == "cordon":
            world.nodes[f"node{index}"] = NodeView(cordoned=True)
        elif pod in world.pods and world.plan.group:
            harm = {"kill": lambda pod, i=index: world.kill(pod, i // 4), "delete": world.delete}
            harm.get(event, world.pods.pop)(pod)
    world.edit(suspend=False)
    world.nodes = {name: replace(node, cordoned=False) for name, node in world.nodes.items()}
    for _ in range(4):
        world.respawn_all()
        world.wait(3)
    assert (world.status.phase, len(world.slots)) == ("Running", 6)
    assert sorted(world.pods) == sorted(world.status.pods)
    assert len(world.pods) == 4


@pytest.mark.parametrize(("resizes", "size"), [(False, 0), (True, 2)])
def test_a_job_that_only_shows_its_steps_is_never_resized(resizes, size):
    world = running(capacity=3, minNodes=2, checkpoint={"path": "/c"})
    can = Capabilities(shows_steps=True, resizes=resizes)
    for pod in world.members:
        world.report(pod, level=can.level, capabilities=can, step=5)
    world.nodes[world.node_of(world.settle().members[0])] = NodeView(cordoned=True)
    world.delete(world.members[0])
    assert len(world.settle().members) == size
    assert world.status.can == can

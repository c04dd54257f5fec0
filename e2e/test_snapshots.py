"""A sharded job with no checkpoint loses a node for good, and goes on from memory."""

import json
import shutil

import pytest

from e2e.harness import Job, arena, wait_until
from e2e.harness.job import SCRIPTS
from tests.chaos import checks, train_sharded
from tests.chaos.board import Board

STEPS, HELD_AT = 8, 4
NONCE_BYTES = 32  # all that an agent sends to a stranger


@pytest.fixture
def board(namespace):
    arena.copy_scripts(namespace.shared)
    shutil.copy(SCRIPTS / "neighbour.py", namespace.shared)
    (board := Board(namespace.shared)).set_pace(HELD_AT, 600)
    return board


def test_fsdp2_with_tensor_parallelism_on_a_stream_loses_a_node(
    cluster, operator, namespace, board
):
    command = "python", "-m", train_sharded.__name__, str(STEPS)
    template = namespace.pod_template(*command, env={"OMP_NUM_THREADS": "1"})
    spec = {"nodes": 2, "spares": 1, "processesPerNode": 2}
    job = Job(namespace, "llm", template, remediation={"snapshots": "EveryStep"}, **spec)
    template = namespace.pod_template("python", "neighbour.py", gpus=0)
    neighbour = Job(namespace, "neighbour", template, nodes=1, warmRestart=False)
    job.wait_for("to take steps", lambda _: len(board.journal("commit")) == 4 * HELD_AT)
    assert_cannot_read(neighbour, board, operator)

    lost, survivor, spare = job.status()["pods"]
    cluster.kill_node(dead := job.nodes()[0])
    board.set_pace(STEPS, 0)

    status = job.wait_for_phase("Succeeded")
    assert status["pods"][:2] == [spare, survivor] and lost not in status["pods"]
    assert job.remedies() == [("ReplacePod", "NodeSilent"), ("LoadSnapshot", "Resumed")]
    assert dead not in {job.pods()[pod]["spec"]["nodeName"] for pod in (spare, survivor)}
    held = status["snapshots"]
    assert (held["active"], held["mirrored"], held["resumes"]) == (True, True, 1)
    assert "checkpoint" not in status
    taken = {(each["step"], each["plan"]) for each in board.journal("commit")}
    assert len(taken) <= STEPS + 1, "at most one step is repeated"
    checks.check_result(board, *train_sharded.alone(STEPS))


def assert_cannot_read(neighbour, board, operator):
    """It is told where the snapshots are. The test cluster enforces no NetworkPolicy."""

    def newest_parts():
        sealed = (each for each in board.journal("snapshot") if each["step"] == HELD_AT)
        return [(each["holder"], each["part"]) for each in sealed]

    targets = wait_until("the parts", newest_parts, lambda parts: len(parts) == 4)
    board.publish("targets.json", targets)
    status = neighbour.wait_for_phase("Succeeded")
    told = json.loads((board.folder / "answers.json").read_text())
    assert told["answers"] == [["the other end is not of this job", NONCE_BYTES]] * 4
    shown = json.dumps([status, neighbour.pods(), neighbour.namespace.items("events")])
    assert told["key"] and told["key"] not in shown + operator.logs()

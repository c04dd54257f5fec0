"""How a run ends when it is told to, and that it leaves nothing behind."""

import signal

import pytest

from tests.local.runs import NO_TORCH, Run, until, write
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow

# It saves on SIGTERM, which takes until the test lets it go, and then exits as if it had finished.
SAVER = """
import os, signal, subprocess, time
if os.environ["TRIMTAB_PLAN"] != "1":
    raise SystemExit
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(os.write(1, b"saving\\n")))
if "NODE_RANK" not in os.environ:
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
print("training")
while not (signals and os.path.exists("release")):
    time.sleep(0.02)
open(f"saved{os.environ['RANK']}", "w").write(str(len(signals)))
"""


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "train.py", SAVER)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        NO_TORCH,
        ["sh", "-c", "python -S train.py; touch went-on"],
        ["sh", "-c", "torchrun --no-python python -S train.py | cat; touch went-on"],
        ["sh", "-c", "torchrun --no-python python -S -c 0; python -S train.py; touch went-on"],
    ],
    ids=["direct", "shell", "torchrun", "after a torchrun"],
)
def test_ctrl_c_gives_each_worker_one_sigterm_and_time_to_save(folder, command):
    nodes = 1 if "torchrun" in command[-1] else 2
    with Run(folder, command, nodes=nodes, grace=1000) as run:
        run.wait_for_output("training$", nodes)
        agents = [run.agent(index) for index in range(nodes)]
        run.process.send_signal(signal.SIGINT)
        run.wait_for_output("saving$", nodes)
        for agent in agents:  # a second cause to stop, after the Plan
            agent.terminate()
        (folder / "release").touch()
        status = run.wait()
    assert (run.process.returncode, status.phase) == (130, Phase.SUSPENDED)
    assert [(folder / f"saved{rank}").read_text() for rank in range(nodes)] == ["1"] * nodes
    assert not (folder / "went-on").exists()


def test_a_worker_that_outstays_the_grace_period_is_killed(folder):
    with Run(folder, NO_TORCH, grace=2) as run:
        run.wait_for_output("training$")
        run.process.terminate()
        assert run.wait().phase is Phase.SUSPENDED
    assert not (folder / "saved0").exists()


def test_exit_0_after_a_sigterm_to_the_pod_is_no_success(folder):
    (folder / "release").touch()
    with Run(folder, NO_TORCH, grace=1000) as run:
        run.wait_for_output("training$")
        run.agent(0).terminate()
        status = run.wait()
    assert (folder / "saved0").exists()
    assert (status.phase, status.restarts) == (Phase.SUCCEEDED, 1)


def test_a_second_ctrl_c_does_not_wait(folder):
    with Run(folder, NO_TORCH, nodes=2, spares=1, grace=1000) as run:
        run.wait_for_output("training$", 2)
        run.process.send_signal(signal.SIGINT)
        run.wait_for_output("saving$", 2)
        run.process.send_signal(signal.SIGINT)
        run.wait()
    assert run.process.returncode == 130


@pytest.mark.parametrize("moment", ["starting", "training"])
def test_a_killed_run_leaves_no_process(folder, moment):
    (folder / "release").touch()
    # This Python does not start until the run is dead.
    slow = 'while [ -e hold ]; do sleep 0.05; done; exec python "$@"'
    write(folder / "slow", f"#!/bin/sh\n{slow}").chmod(0o755)
    if moment == "starting":
        (folder / "hold").touch()
    prefix = ["env", f"TMPDIR={folder}"]  # it has no chance to remove its scratch folder
    with Run(folder, NO_TORCH, python="./slow", warmRestart=False, prefix=prefix) as run:
        run.agent(0) if moment == "starting" else run.wait_for_output("training$")
        run.process.kill()
        run.process.wait()
        (folder / "hold").unlink(missing_ok=True)
        until(lambda: not run.processes(), "the pods to end")


def test_nohup_keeps_a_run_going(tmp_path):
    script = "echo training; until [ -e release ]; do sleep 0.05; done"
    with Run(tmp_path, ["sh", "-c", script], prefix=["nohup"]) as run:
        run.wait_for_output("training$")
        run.process.send_signal(signal.SIGHUP)
        (tmp_path / "release").touch()
        assert run.wait().phase is Phase.SUCCEEDED


@pytest.mark.parametrize("redirection", ["| head -n 1", ">/dev/full"])
def test_a_run_outlives_its_output(tmp_path, redirection):
    prefix = ["bash", "-o", "pipefail", "-c", f'"$@" 2>&1 {redirection}', "bash"]
    with Run(tmp_path, ["seq", "50000"], prefix=prefix) as run:
        status = run.wait()
    assert (run.process.returncode, status.phase) == (0, Phase.SUCCEEDED)
    assert "[node 0] 50000\n" in (run.out / "logs" / f"{status.pods[0]}.log").read_text()


def test_a_temporary_folder_may_be_deeper_than_a_socket_address_is_long(tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    with Run(tmp_path, ["true"], prefix=["env", f"TMPDIR={deep}"]) as run:
        assert run.wait().phase is Phase.SUCCEEDED
    assert not list(deep.iterdir())

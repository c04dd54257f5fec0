"""Each form of command, on two nodes, against the real torchrun."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.local.runs import BIN, TIMEOUT_SECONDS, Run, write
from trimtab.pod.ports import reserve
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow

PROBE = Path(__file__).with_name("probe.py")
CONTRARY = "--nnodes=5 --node_rank=3 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:1".split()  # noqa: SIM905
ONCE = {"remediation": {"maxRetries": 0}}
COLD = ONCE | {"warmRestart": False}

OWN_TO_A_RUN = re.compile(r"MASTER_PORT|TORCHELASTIC_(RUN_ID|MAX_RESTARTS|ERROR_FILE)")
ADDED = r"TRIMTAB_.*|PYTHONUNBUFFERED|OMP_NUM_THREADS|(GLOO|NCCL)_SOCKET_IFNAME|TEST_RUN|PATH"
ADDED += r"|NODE_RANK|PYTHONPATH"
ADDED += r"|NCCL_(HOSTID|IB_DISABLE)"  # by a local run
ADDED += r"|TORCHINDUCTOR_CACHE_DIR|KMP_.*"  # by importing torch
ADDED_BY_WRAPPERS = r"|PET_.*|ACCELERATE_.*|PWD|SHLVL|_"


def seen(folder, label, rank):
    return json.loads((folder / f"{label}-{rank}.json").read_text())


def additions(environment):
    ours = {k.upper(): v for k, v in os.environ.items()} | os.environ  # accelerate adds upper case
    return {k: v for k, v in environment.items() if ours.get(k) != v and "PYTEST" not in k}


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    """What torchrun adds to the environment of each rank, by the number of processes a node."""
    folder = tmp_path_factory.mktemp("torchrun")
    twice = """
import sys
from torch.distributed.run import main
node, probe, *ports = sys.argv[1:]
for count, port in enumerate(ports, 1):
    main(["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={count}",
          "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}",
          probe, f"reference{count}"])
"""
    with reserve("127.0.0.1") as first, reserve("127.0.0.1") as second:
        ports = [str(each.getsockname()[1]) for each in (first, second)]
        where = {"cwd": folder, "env": os.environ}
        nodes = [
            subprocess.Popen([sys.executable, "-c", twice, node, PROBE, *ports], **where)
            for node in "01"
        ]
        assert [node.wait(TIMEOUT_SECONDS) for node in nodes] == [0, 0]
    references = {
        count: [
            additions(seen(folder, f"reference{count}", rank)["environment"])
            for rank in range(2 * count)
        ]
        for count in (1, 2)
    }
    for reference in references[1] + references[2]:
        reference.pop(
            "TORCHELASTIC_SIGNALS_TO_HANDLE", None
        )  # from one part of torchrun to another
    return references


def check(folder, label, references, added=ADDED, **differences):
    for rank, reference in enumerate(references):
        worker = seen(folder, label, rank)
        assert worker["total"] == sum(range(len(references) + 1)), label
        environment = worker["environment"]
        for name, value in (reference | differences).items():
            assert name in environment, label
            assert environment[name] == value or OWN_TO_A_RUN.fullmatch(name), (label, name)
        extra = additions(environment).keys() - reference.keys()
        assert not [name for name in extra if not re.fullmatch(added, name)], label


@pytest.mark.parametrize(
    ("command", "processes"),
    [
        (["python", "probe.py"], 1),
        (["python", "-sB", "-W", "ignore", "-Xutf8", "-mprobe"], 1),
        (["python", "-c", "import probe"], 1),
        (["torchrun", *CONTRARY, "--nproc_per_node", "2", "probe.py"], 2),
        (["python", "-m", "torch.distributed.run", "--standalone", "-m", "probe"], 1),
    ],
    ids=["script", "flags and -m", "-c", "torchrun", "torch.distributed.run"],
)
def test_a_direct_command(tmp_path, torchrun, command, processes):
    shutil.copy(PROBE, tmp_path)
    spec = ONCE if processes > 1 else COLD  # whichever imports less
    with Run(tmp_path, [*command, "--nnodes", "a b", "direct"], nodes=2, **spec) as run:
        assert run.wait().phase is Phase.SUCCEEDED
    check(tmp_path, "direct", torchrun[processes])
    assert seen(tmp_path, "direct", 1)["argv"][1:] == ["--nnodes", "a b", "direct"]
    assert seen(tmp_path, "direct", 1)["utf8"] or "-Xutf8" not in command


def test_a_wrapper_that_calls_each_launcher_in_turn(tmp_path, torchrun):
    shutil.copy(PROBE, tmp_path)
    write(tmp_path / "image/sitecustomize.py", "import sys; sys.customized_by_the_image = True")
    script = f"""
        set -e
        PYTHONPATH=image torchrun --standalone probe.py overwritten
        python -m torch.distributed.launch {" ".join(CONTRARY)} probe.py launch
        accelerate launch --num_processes 1 probe.py simple
        accelerate launch --multi_gpu --num_processes 2 probe.py multi
        python probe.py plain
    """
    env = {"PYTHONPATH": tmp_path / "image", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": 1}
    with Run(tmp_path, ["sh", "-c", script], env=env, nodes=2, processesPerNode=1, **ONCE) as run:
        assert run.wait().phase is Phase.SUCCEEDED
    added = ADDED + ADDED_BY_WRAPPERS + "|HF_.*"
    for label in ("overwritten", "launch", "simple", "multi"):
        check(tmp_path, label, torchrun[1], added)
    check(tmp_path, "plain", torchrun[1], added, TORCHELASTIC_USE_AGENT_STORE="False")
    assert seen(tmp_path, "launch", 1)["argv"][1:] == ["--local-rank=0", "launch"]
    assert all(seen(tmp_path, label, 0)["image"] for label in ("overwritten", "launch", "plain"))


def test_workers_wait_for_a_late_pod_and_a_step_for_one_pod_runs_alone(tmp_path):
    script = """
        set -e
        if [ "$NODE_RANK" = 0 ]; then until [ -e go ]; do sleep 0.1; done; fi
        torchrun --no-python sh -c 'touch "train-$RANK-of-$WORLD_SIZE"'
        if [ "$NODE_RANK" = 1 ]; then
          torchrun --standalone --nproc-per-node=1 --no-python bash -c 'touch "eval-$WORLD_SIZE"'
        fi
    """
    with Run(tmp_path, ["sh", "-c", script], nodes=2, processesPerNode=2, **COLD) as run:
        status = run.wait_for_status(lambda status: status.condition("Waiting"))
        assert status.pods[0] in status.condition("Waiting").message
        assert not list(tmp_path.glob("train-*"))
        (tmp_path / "go").touch()
        assert run.wait().phase is Phase.SUCCEEDED
    assert len(list(tmp_path.glob("train-?-of-4"))) == 4
    assert [each.name for each in tmp_path.glob("eval-*")] == ["eval-1"]


def test_a_pipe_hides_no_failure(tmp_path):
    write(
        tmp_path / "train.py",
        """
        import os, signal, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(1000)
        print("x" * 200_000)
        raise KeyError("own")
        """,
    )
    script = "torchrun --no-python python -S train.py 2>&1 | tee log; touch went-on$TRIMTAB_PLAN"
    with Run(tmp_path, ["sh", "-c", script], remediation={"maxRetries": 1}) as run:
        run.wait_for_output("training as node")
        worker = run.find(lambda process: "worker" in process.cmdline(), "the worker")
        worker.parent().kill()  # the launcher that stands in for torchrun
        status = run.wait()
    assert status.phase is Phase.FAILED
    reasons = [each.reason for each in status.decisions if each.action == "RestartWorkers"]
    assert reasons == ["WorkerKilled", "WorkerError"]
    assert status.last_failure.rank == 0
    assert 'raise KeyError("own")' in status.last_failure.traceback
    assert not (tmp_path / "went-on3").exists()
    assert all(line.startswith("[rank 0] ") for line in run.output.split("\n") if "xxx" in line)


def test_a_torchrun_out_of_reach_fails_the_job(tmp_path):
    script = f"env -u PYTHONPATH {BIN}/torchrun --nnodes 1 --node-rank 0 --local-addr 127.0.0.1"
    script += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --no-python sleep 1000"
    with Run(tmp_path, ["sh", "-c", script], nodes=2) as run:
        failed = run.wait().condition("Failed")
    assert failed.reason == "InvalidCommand"
    assert "formed a group of 1 nodes, not 2" in failed.message


@pytest.mark.parametrize(
    ("command", "spec", "reason", "cause"),
    [
        (["torchrun", "--nproc-per-nod3=2", "a.py"], {}, "InvalidCommand", "--nproc-per-nod3"),
        (["torchrun", "--nproc-per-node=cpu", "a.py"], {}, "InvalidCommand", "processesPerNode"),
        (["python3.99", "a.py"], {}, "PythonNotFound", "python3.99"),
        (["python3.99", "a.py"], {"python": "python"}, "InvalidCommand", "cannot run python3.99"),
        (["./missing.sh"], ONCE, "RetriesExhausted", "cannot run ./missing.sh"),
    ],
)
def test_a_command_that_cannot_work_fails_with_the_cause(tmp_path, command, spec, reason, cause):
    with Run(tmp_path, command, **spec) as run:
        failed = run.wait().condition("Failed")
    assert (run.process.returncode, failed.reason) == (1, reason)
    assert cause in failed.message

"""What status says of a recovery, against the times that the workers themselves print."""

import os
import re
import shutil
import signal
import time

import pytest

from tests.local.runs import Run, until, write
from trimtab.protocol import Milestone
from trimtab_operator.cli.explain.decisions import describe_decision

pytestmark = pytest.mark.slow

IMPORT_SECONDS, OUTAGE_SECONDS = 1.5, 3
TRAIN = f"""
    import os, sys, time
    import torch, torch.distributed as dist
    import trimtab

    restarted = os.path.exists("began")
    open("began", "w")
    time.sleep({IMPORT_SECONDS} * restarted)
    dist.init_process_group("gloo")
    if sys.argv[1] == "unchanged":
        while True:
            dist.barrier()
            print(f"restarted={{restarted}} at {{time.time()}}", flush=True)
            time.sleep(0.05)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = trimtab.manage(model, optimizer, torch.ones(8, 1), global_batch_size=8)
    for step in run.steps(10**6):
        for batch in step.micro_batches():
            step.scale(model(batch).mean()).backward()
        optimizer.step()
        if step.number == 2 and not restarted:
            run.checkpoint()
        print(f"restarted={{restarted}} at {{time.time()}}", flush=True)
        time.sleep(0.05)
"""


def recovery(run, end):
    """The decision, and when the new worker printed its first line."""

    def ended(status):
        return [each for each in status.decisions if each.recovery_end is end]

    [decision] = ended(run.wait_for_status(ended))
    return decision, float(run.wait_for_output(r"restarted=True at (\S+)")[0])


def test_a_worker_dies_with_its_checkpoints_while_the_operator_is_away(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    spec = {"checkpoint": {"path": "saved"}, "remediation": {"snapshots": "Disabled"}}
    with Run(tmp_path, ["python", "train.py", "manage"], **spec) as run:
        run.wait_for_status(lambda status: status.checkpoint and status.checkpoint.step)
        worker = run.worker(0)
        os.kill(run.process.pid, signal.SIGSTOP)
        worker.kill()
        killed = time.time()
        shutil.rmtree(tmp_path / "saved")
        until(lambda: time.time() > killed + OUTAGE_SECONDS, "the outage")
        os.kill(run.process.pid, signal.SIGCONT)
        outage = time.time() - killed
        decision, stepped = recovery(run, Milestone.STEP)
        status = run.wait_for_status(lambda now: now.checkpoint.step is None)
        assert "StartOver" in [each.action for each in status.decisions]
        timed = run.wait_for_status(lambda now: now.bottleneck)
    assert decision.recovery_seconds == pytest.approx(stepped - killed, abs=1)
    assert decision.outage_seconds == pytest.approx(outage, abs=1)
    assert re.search(
        r"next step was done \S+ after the fault. The operator was", describe_decision(decision)
    )
    assert timed.bottleneck == "script"


def test_an_unchanged_script_is_timed_past_its_imports(tmp_path):
    write(tmp_path / "train.py", TRAIN)
    with Run(tmp_path, ["python", "train.py", "unchanged"]) as run:
        run.wait_for_output("restarted=False")
        run.worker(0).kill()
        killed = time.time()
        decision, began = recovery(run, Milestone.COLLECTIVE)
    assert decision.recovery_seconds == pytest.approx(began - killed, abs=1)
    assert decision.outage_seconds is None

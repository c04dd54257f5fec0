"""Jobs that stop, resume and fail, and the script outside any job."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.local.runs import BIN, TIMEOUT_SECONDS, Run
from tests.loops.elastic import recipe, train_managed
from tests.loops.elastic.jobs import ENVIRONMENT, SCRIPT, Job, assert_trained, sizes
from tests.loops.elastic.scenario import Fault, Scenario, journal
from trimtab.protocol.capabilities import Level
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow

SAVED = {"path": "saved"}


def saved(status):
    return status.checkpoint and status.checkpoint.step


def test_a_suspended_job_resumes_at_another_size_and_outlives_all_its_workers(tmp_path):
    faults = (
        Fault("evaluate", 2, 0, "await request"),
        Fault("evaluate", 5, 0, "await sigterm"),
        Fault("evaluate", 9, 0, "await request"),
        Fault("evaluate", 12, 0, "await break"),
    )
    scenario = Scenario(14, faults)
    with Job(tmp_path, scenario, processesPerNode=3, checkpoint=SAVED, grace=300) as job:
        job.wait_for_fault(0)
        job.process.send_signal(signal.SIGUSR1)
        status = job.wait_for_status(saved)
        assert (status.checkpoint.step, status.checkpoint.answered) == (3, 1)
        job.wait_for_fault(1)
        job.process.send_signal(signal.SIGINT)
        status = job.wait()
    assert (status.phase, job.process.returncode) == (Phase.SUSPENDED, 130)
    assert status.checkpoint.step == len(sizes(job)) == 6
    assert not job.journal("end")

    (tmp_path / "out" / "status.json").unlink()
    with Job(tmp_path, scenario, processesPerNode=2, checkpoint=SAVED) as job:
        job.wait_for_fault(2)
        job.process.send_signal(signal.SIGUSR1)
        newest = Path(job.wait_for_status(lambda now: saved(now) == 10).checkpoint.path)
        job.wait_for_fault(3)
        (data := newest / "__0_0.distcp").write_bytes(data.read_bytes()[::-1])
        workers = [job.worker(0), job.worker(1)]
        for act in ("suspend", "kill"):  # so that neither outlives the other
            for worker in workers:
                getattr(worker, act)()
        final = job.succeed(restarts=1)
    steps = [entry["step"] for entry in job.journal("commit") if entry["leader"]]
    assert steps == [*range(12), *range(status.checkpoint.step, 14)]
    [skip] = [decision for decision in final.decisions if decision.action == "SkipCheckpoint"]
    assert newest.name in skip.message


def test_a_job_that_is_suspended_as_it_loses_its_first_worker_is_saved_by_another(tmp_path):
    faults = (Fault("evaluate", 2, 0, "hold"), Fault("forward", 2, 0))
    with Job(tmp_path, Scenario(9, faults), processesPerNode=3, checkpoint=SAVED, grace=300) as job:
        job.wait_for_fault(0)
        job.process.send_signal(signal.SIGINT)
        job.wait_for_output("stopping the workers")
        (tmp_path / "release").touch()
        assert job.wait().phase is Phase.SUSPENDED
    assert len(job.journal("fault")) == 2
    assert {each.parent.name[:14] for each in tmp_path.glob("saved/*/manifest.json")} == {
        "step-000000002"
    }


def test_a_slow_worker_gets_fewer_samples_of_the_same_batch(tmp_path):
    with Job(tmp_path, Scenario(33, slow_rank=1), processesPerNode=2) as job:
        job.succeed()
    shares = [len(each["samples"]) for each in job.journal("samples") if each["rank"] == 1]
    assert shares[0] == 5 and min(shares) < 4


def test_a_bug_fails_the_job_with_its_traceback(tmp_path):
    spec = {"processesPerNode": 2, "remediation": {"maxRetries": 1}}
    with Job(tmp_path, Scenario(5, bug_in=2), **spec) as job:
        status = job.wait()
    assert (status.phase, job.process.returncode) == (Phase.FAILED, 1)
    assert status.last_failure.summary == "KeyError: 'no such key'"
    assert 'batch["no such key"]' in status.last_failure.traceback
    assert not job.journal("end")


def test_the_same_file_runs_under_python_and_under_torchrun(tmp_path):
    torchrun = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    commands = {1: [BIN / "python"], 2: [BIN / "torchrun", *torchrun, "--local-addr=127.0.0.1"]}
    environment = os.environ | ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    for size, command in commands.items():
        (folder := tmp_path / str(size)).mkdir()
        Scenario(5).write(folder)
        subprocess.run(
            [*command, *SCRIPT], cwd=folder, env=environment, timeout=TIMEOUT_SECONDS, check=True
        )
        assert_trained(folder, 5)
        assert {entry["size"] for entry in journal(folder, "commit")} == {size}


def test_a_managed_job_reports_its_steps_and_resumes_from_its_checkpoint(tmp_path):
    command = ["python", "-m", train_managed.__name__]
    steps, kept = train_managed.STEPS, train_managed.SAVED
    spec = {"processesPerNode": 2, "checkpoint": SAVED, "remediation": {"snapshots": "Disabled"}}
    with Run(tmp_path, command, env=ENVIRONMENT, **spec) as run:
        run.wait_for_status(lambda now: now.level is Level.MANAGED and saved(now) == kept)
        (tmp_path / "release").touch()
        status = run.wait()
    assert (status.phase, status.restarts, status.step) == (Phase.SUCCEEDED, 1, steps)
    committed = [entry["step"] for entry in journal(tmp_path, "commit")]
    assert committed == [*range(kept + 2), *range(kept, steps)]
    spent = {name for name, seconds in status.goodput.gpu_seconds if seconds}
    assert spent >= {"productive", "start_up", "checkpoint", "recovery", "redone_work"}
    assert not spent & {"degraded_capacity", "idle_spare"}
    last = [span.loss for span in status.history.read() if span.losses][-1]
    assert min(losses := recipe.oracle(steps).losses) - 1e-4 <= last <= max(losses)
    recipe.assert_weights(torch.load(tmp_path / "weights.pt"), steps)

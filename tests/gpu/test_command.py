"""The command itself, with no GPU: on the stand-in, without one, and over checks that hang."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.gpu import runner
from tests.gpu.catalog import CHECKS, Check
from tests.gpu.environment import ROOT
from tests.gpu.record import Record
from tests.local.runs import alive

# It ignores the interrupt, and has a stopped child in another session.
HANG = """
import os, signal, subprocess
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
child.send_signal(signal.SIGSTOP)
print(child.pid, flush=True)
child.wait()
"""


def make_test_gpu(arguments, **variables):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    variables = os.environ | {"PYTHONPYCACHEPREFIX": ""} | variables  # use the bytecode there is
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_check_passes_on_the_stand_in(tmp_path):
    result = make_test_gpu(f"--stand-in --time-factor=3 --out={tmp_path}", PIP_NO_INDEX="1")
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    record = (tmp_path / "record.txt").read_text()
    assert "SIMULATED" in record.splitlines()[0]
    assert f"{len(CHECKS)} of {len(CHECKS)} passed" in record
    assert os.listdir(tmp_path) == ["record.txt"]


@pytest.mark.slow
def test_without_a_gpu_it_fails_and_leaves_no_earlier_record(tmp_path):
    (tmp_path / "record.txt").write_text("all passed")
    result = make_test_gpu(f"--out={tmp_path}", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert result.returncode and "these checks need a GPU" in result.stderr
    assert not os.listdir(tmp_path)


def run(folder, checks, lanes, seconds):
    """Here a check's `tests` is a Python program. Return the record, and the order of events."""
    record, events = Record(folder / "record", "", checks, time.monotonic()), []

    def start(check):
        arguments = [sys.executable, "-S", "-c", check.tests]
        return runner.Command(arguments, dict(os.environ), folder / check.name, check.seconds)

    def report(check, outcome, seconds):
        record.add(check.name, outcome, seconds)
        events.append(check.name)

    runner.run_all(checks, start, lanes, time.monotonic() + seconds, report)
    assert not record.passed
    return [line[18:28].strip() for line in (folder / "record").read_text().split("\n")], events


def assert_gone(log):
    pid = int(log.read_text())
    assert not (psutil.pid_exists(pid) and alive(psutil.Process(pid)))


@pytest.mark.slow
def test_a_hang_is_cleaned_up_and_hides_no_other_result(tmp_path):
    checks = [Check("hangs", HANG, 1), Check("fails", "1/0", 60), Check("alone", "", 60, True)]
    outcomes, events = run(tmp_path, [*checks, Check("last", "", 60)], lanes=2, seconds=120)
    assert outcomes[1:5] == ["TIMED OUT", "FAILED", "passed", "passed"]
    assert events[4:] == ["alone", "alone", "last", "last"]
    assert_gone(tmp_path / "hangs")


@pytest.mark.slow
def test_a_run_that_is_cut_short_says_so(tmp_path):
    outcomes, _ = run(tmp_path, [Check("hangs", HANG, 60), Check("next", "", 60)], 1, seconds=3)
    assert outcomes[1:3] == ["CUT SHORT", "NOT RUN"]
    assert_gone(tmp_path / "hangs")

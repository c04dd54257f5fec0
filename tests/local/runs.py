"""Drive `trimtab run` from outside, as its user would.

    with Run(tmp_path, ["python", "train.py"], nodes=2, spares=1) as run:
        run.wait_for_output(r"step 5 ")
        run.worker(1).kill()
        assert run.wait().phase is Phase.SUCCEEDED

Waits end on what they wait for, so their limit is generous. A failure shows the run's output.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil

from trimtab import protocol

if sys.version_info >= (3, 11):  # noqa: UP036 - the oldest Python has no operator, and no `Run`
    from trimtab_operator.api.base import API_VERSION
    from trimtab_operator.api.status import Status

BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 300
NO_TORCH = ["python", "-S", "train.py"]  # with no torch in sight, no store has to import it
_MARK = "TEST_RUN"  # in the environment of all that a run starts


def until(condition, what, timeout=TIMEOUT_SECONDS):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def manifest(folder, command, *, env=None, grace=None, name="test", **spec):
    """A job that works in `folder`. `spec` takes the manifest's own field names."""
    container = {
        "name": "trainer",
        "image": "unused",
        "command": [str(word) for word in command],
        "workingDir": str(folder),
        "env": [{"name": name, "value": str(value)} for name, value in (env or {}).items()],
    }
    pod = {"containers": [container]}
    if grace is not None:
        pod["terminationGracePeriodSeconds"] = grace
    return {
        "apiVersion": API_VERSION,
        "kind": "TrainingJob",
        "metadata": {"name": name},
        "spec": {"nodes": 1, "template": {"spec": pod}} | spec,
    }


class Run:
    """Takes the arguments of `manifest`. `prefix` goes before `trimtab` on its command line."""

    def __init__(self, folder, command, *, prefix=(), **job):
        self.folder, self.out, self._mark = folder, folder / "out", uuid.uuid4().hex
        file = write(folder / "job.yaml", json.dumps(manifest(folder, command, **job)))
        with (folder / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [*prefix, BIN / "trimtab", "run", file, "--out", self.out],
                env=os.environ | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output[-20_000:])  # pytest shows it if the test fails
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    @property
    def output(self):
        return (self.folder / "output").read_bytes().decode(errors="replace")

    @property
    def status(self):
        if not (file := self.out / "status.json").exists():
            return Status()
        fields = json.loads(file.read_text())
        del fields["apiVersion"]
        return Status.model_validate(fields)

    def wait_for(self, condition, what):
        """Like `until`, but gives up when the run ends."""

        def check():
            ended, value = self.process.poll() is not None, condition()
            assert value or not ended, f"the run ended while waiting for {what}"
            return value

        return until(check, what)

    def wait_for_output(self, pattern, count=1):
        """Wait for `count` matches since the start, and return all, as `re.findall` does."""

        def matches():
            found = re.findall(pattern, self.output, re.MULTILINE)
            return found if len(found) >= count else None

        return self.wait_for(matches, f"{count} of {pattern!r}")

    def wait_for_status(self, condition):
        return self.wait_for(lambda: condition(status := self.status) and status, "a status")

    def wait(self):
        """Wait for the end, check that it left no process, and return the final status."""
        self.process.wait(TIMEOUT_SECONDS)
        self.assert_no_process_left()
        return self.status

    def assert_no_process_left(self):
        left = self.processes()
        assert not left, f"left behind: {left}"

    def processes(self):
        """All that the run has started, orphans included. Signal them through psutil."""
        return [
            process
            for process in psutil.process_iter()
            if _environment(process).get(_MARK) == self._mark and process.pid != self.process.pid
        ]

    def worker(self, rank):
        def is_it(process):
            # A fork's /proc/PID/environ is its template's, but it has a name of its own.
            named = process.name() == f"python rank {rank}"
            in_rank = named or _environment(process).get("RANK") == str(rank)
            return in_rank and (parent := process.parent()) and parent.name() == "trimtab-launch"

        return self.find(is_it, f"rank {rank}")

    def agent(self, index):
        """The agent of `status.pods[index]`."""
        pod = self.wait_for_status(lambda status: status.pods).pods[index]

        def is_it(process):
            in_pod = _environment(process).get(protocol.POD_VARIABLE) == pod
            return in_pod and process.ppid() == self.process.pid

        return self.find(is_it, f"the agent of {pod}")

    def find(self, condition, what):
        def search():
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if condition(process):
                        return process
            return None

        return self.wait_for(search, what)


def _environment(process):
    try:
        return process.environ()
    except psutil.Error:
        return {}

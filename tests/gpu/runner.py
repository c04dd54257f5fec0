"""Run commands side by side, each within its time, and leave none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

from tests.gpu.environment import ROOT

PASSED, FAILED, TIMED_OUT = "passed", "FAILED", "TIMED OUT"
CUT_SHORT, NOT_RUN = "CUT SHORT", "NOT RUN"
_MARK = "TRIMTAB_GPU_CHECK"  # in the environment of all that a command starts
_GRACE_SECONDS = 3.0  # for pytest to say where it was, and again for killed processes to go
_POLL_SECONDS = 0.05


class Command:
    """One process group, and all that leaves it: jobs start sessions of their own."""

    def __init__(self, arguments, variables, log, seconds):
        self._mark, self._began, self._limit = uuid.uuid4().hex, time.monotonic(), seconds
        self._interrupted = False
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                arguments,
                cwd=ROOT,
                env=variables | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def seconds(self):
        return time.monotonic() - self._began

    def poll(self):
        """Return the outcome, or None while there is none."""
        code = self._process.poll()
        if code is None and self.seconds < self._limit + _GRACE_SECONDS:
            if self.seconds >= self._limit and not self._interrupted:
                self._interrupted = True
                self._process.send_signal(signal.SIGINT)
            return None
        self.kill()
        if self._interrupted or code is None:
            return TIMED_OUT
        return FAILED if code else PASSED

    def wait(self):
        try:
            while not (outcome := self.poll()):
                time.sleep(_POLL_SECONDS)
            return outcome
        finally:
            self.kill()

    def kill(self):
        """A process that is stuck in the driver may never go, so the wait has an end."""
        deadline = time.monotonic() + _GRACE_SECONDS
        self._process.kill()
        while (left := self._processes()) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        self._process.poll()

    def _processes(self):
        found, marked = [], f"{_MARK}={self._mark}".encode()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if marked in Path("/proc", pid, "environ").read_bytes():
                    found.append(int(pid))
        return found


def run_all(checks, start, lanes, deadline, report):
    """Run `start(check)` in order, `lanes` at a time, until `deadline` on the monotonic clock.

    `report(check, outcome, seconds)` hears of each start, as `CUT_SHORT`, and of each end.
    """
    waiting, running = list(checks), {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            if waiting and len(running) < lanes and _may_join(waiting[0], running):
                check = waiting.pop(0)
                report(check, CUT_SHORT, None)  # which stands if this process is killed
                running[check] = start(check)
            for check, command in list(running.items()):
                if outcome := command.poll():
                    report(check, outcome, running.pop(check).seconds)
            time.sleep(_POLL_SECONDS)
    finally:
        for check, command in running.items():
            command.kill()
            report(check, CUT_SHORT, command.seconds)


def _may_join(check, running):
    return not (running and any(each.alone for each in (check, *running)))

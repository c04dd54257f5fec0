"""Put one job through its faults, here or on a cluster.

An arena is where the job runs. It has:

    folder, crawl_seconds
    read_status()            the job's, as a dict, or None while it cannot be read
    strike(fault, caught)    returns what was hit and how to undo it, or None if nothing was there
    leaks(ended)             what exists and should not, in words
"""

import collections
import contextlib
import itertools
import time

from tests.chaos import checks, schedule, train_sharded, training
from tests.chaos.board import Board
from tests.chaos.schedule import ANY_TIME, FOREVER, NEW_PLAN, STEPS_PER_ROUND, WITH_THE_LAST

PATIENCE_SECONDS = 240
# Faults in a recovery come with no progress between them.
SPEC = {"checkpoint": {"path": "saved"}, "remediation": {"maxRetries": 12}}
_TRAPLESS = ANY_TIME, WITH_THE_LAST, NEW_PLAN


class Record:
    """The faults that have struck, over all jobs."""

    def __init__(self):
        self.lines, self.distance, self._began = [], 0.0, time.monotonic()
        self.kinds, self.moments, self.levels = (collections.Counter() for _ in range(3))

    def say(self, text):
        self.lines.append(f"[{time.monotonic() - self._began:5.0f} s] {text}")
        print(self.lines[-1], flush=True)

    def count(self, level, fault, when, victim):
        self.kinds[str(fault.kind)] += 1
        self.levels[level] += 1
        self.moments[_MOMENTS.get(when, "in a step")] += 1
        missed = "" if when == fault.when else ", which did not come"
        self.say(f"  {self.kinds.total()}. {fault}{missed} ({victim})")

    @contextlib.contextmanager
    def job(self, seed, number, trial, command):
        """A failure tells how it came about."""
        first = len(self.lines)
        self.say(f"seed {seed}, job {number}: {trial}")
        try:
            yield
        except Exception as error:
            story = "\n".join(self.lines[first:])
            error.add_note(f"The faults so far:\n{story}\nTo repeat it: {command}")
            raise

    def __str__(self):
        tables = (self.levels, self.moments, self.kinds)
        rows = (", ".join(f"{n} {name}" for name, n in each.most_common()) for each in tables)
        head = f"{self.kinds.total()} faults in {time.monotonic() - self._began:.0f} s"
        return "\n".join([f"{head}; weights within {self.distance:.0e}", *rows])


_MOMENTS = {
    ANY_TIME: "at any time",
    WITH_THE_LAST: "together with another",
    schedule.ENDING: "at the end",
    **dict.fromkeys(schedule.SAVING, "in a save"),
    **dict.fromkeys(schedule.RECOVERING, "in a recovery"),
}


def prepare(folder):
    (folder / "saved").mkdir()
    (folder / "saved").chmod(0o777)  # a pod has another user
    Board(folder).set_pace(STEPS_PER_ROUND // 2, 10)


class Soak:
    def __init__(self, trial, arena, record, patience=PATIENCE_SECONDS):
        self._trial, self._arena, self._record, self._patience = trial, arena, record, patience
        self._board, self._status = Board(arena.folder), {}
        self._lasting = []  # when each fault is over, and how to end it

    def run(self):
        try:
            self._recover()
            for number, faults in enumerate(self._trial.rounds, 1):
                self._board.set_pace(STEPS_PER_ROUND * number, self._arena.crawl_seconds)
                if self._steps_left() > STEPS_PER_ROUND // 2:
                    self._play(faults)
            self._require_no_leak()
            self._finish()
        finally:
            self._undo(FOREVER)
        alone = train_sharded.alone if self._trial.level == "sharded" else training.alone
        distance = checks.check_result(self._board, *alone(self._trial.steps))
        if resumes := self._status.get("snapshots", {}).get("resumes"):
            self._record.say(f"  resumes from memory: {resumes}")
        self._record.distance = max(self._record.distance, distance)

    def _play(self, faults):
        plan = None
        for fault, following in itertools.pairwise([*faults, None]):
            came = self._await_moment(fault, plan)
            plan = self._plan()
            if following and following.when not in _TRAPLESS:  # a recovery takes milliseconds
                self._board.set_trap(following.when)
            self._strike(fault, came)
        self._recover()

    def _finish(self):
        if fault := self._trial.last_fault:
            self._board.set_trap(fault.when)
        self._board.set_pace(self._trial.steps, 0)
        if fault:
            self._require("to finish", lambda: self._board.caught(fault.when) or self._ended())
            self._strike(fault, came=True)
        self._require("to end", self._ended)
        assert self._status["phase"] == "Succeeded", f"the job gave up: {self._why()}"
        self._outlast_faults()
        self._require_no_leak()

    def _await_moment(self, fault, plan_before):
        """Whether it came. A mild fault leads to no recovery, and none passes every point."""
        when, unharmed = fault.when, self._trains_from_now(steps=6)
        if when in (ANY_TIME, WITH_THE_LAST):
            time.sleep(fault.delay)
            return True
        if when != NEW_PLAN:
            self._board.set_trap(when)

        def came():
            return self._plan() != plan_before if when == NEW_PLAN else self._board.caught(when)

        self._wait(lambda: came() or unharmed(), self._arena.crawl_seconds * 10)
        time.sleep(fault.delay)
        return bool(came())

    def _strike(self, fault, came):
        caught = self._board.caught(fault.when) if fault.near else None
        if not self._ended() and (hit := self._arena.strike(fault, caught)):
            victim, undo = hit
            self._record.count(self._trial.level, fault, fault.when if came else ANY_TIME, victim)
            if undo:
                self._lasting.append((time.monotonic() + fault.seconds, undo))
        self._board.clear_trap(fault.when)

    def _recover(self):
        """Once its faults are over, the job must train at its full size, and go on doing so."""
        self._outlast_faults()
        self._require("to train at its full size", self._trains_from_now(steps=3))
        assert self._status["phase"] != "Failed", f"the job gave up: {self._why()}"

    def _outlast_faults(self):
        self._wait(lambda: all(end == FOREVER for end, _ in self._lasting), FOREVER)

    def _trains_from_now(self, steps):
        since = len(self._board.journal("commit"))

        def trains():
            commits = self._board.journal("commit")[since:]
            whole = [each for each in commits if each["size"] == self._trial.size]
            done = {each["step"] for each in whole if each["plan"] == commits[-1]["plan"]}
            return self._ended() or (len(done) >= steps and self._status.get("phase") == "Running")

        return trains

    def _require(self, what, condition):
        met = self._wait(condition, self._patience)
        assert met, f"stuck: waited {self._patience} s for the job {what}. {self._why()}"

    def _require_no_leak(self):
        def leaks():
            return self._arena.leaks(self._ended())

        clean = self._wait(lambda: not leaks(), self._patience, 0.5)
        assert clean, f"leaked: {', '.join(leaks())}"

    def _wait(self, condition, seconds, pause=0.05):
        deadline = time.monotonic() + seconds
        while True:
            self._undo(time.monotonic())
            self._status = self._arena.read_status() or self._status
            if (met := condition()) or time.monotonic() > deadline:
                return met
            time.sleep(pause)

    def _undo(self, now):
        for each in [each for each in self._lasting if each[0] <= now]:
            self._lasting.remove(each)
            each[1]()

    def _plan(self):
        return self._status.get("plan", {}).get("number")

    def _ended(self):
        return self._status.get("phase") in ("Succeeded", "Failed")

    def _steps_left(self):
        commits = self._board.journal("commit")
        return 0 if self._ended() else self._trial.steps - 1 - commits[-1]["step"]

    def _why(self):
        decisions = self._status.get("decisions", [])[-5:]
        lines = (f"\n  {each['action']}: {each['message']}" for each in decisions)
        return f"It is {self._status.get('phase')}, and its last decisions were:{''.join(lines)}"

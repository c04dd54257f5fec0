"""The agent's account of its workers, from the Plan that starts them to the one that stops them."""

from __future__ import annotations

import dataclasses
import signal
import time

from trimtab.agent import failures, messages, processes
from trimtab.agent.messages import (
    Activity,
    Doomed,
    Exited,
    Exiting,
    Raised,
    Spawned,
    Start,
    StoreDied,
)
from trimtab.agent.team import Team
from trimtab.protocol import Cause, Failure, Plan, Report, State

_EXIT_SECONDS = 3.0  # for a script that has raised: its exit handlers may be saving something


class Attempt:
    def __init__(self, start: Start, pod: str) -> None:
        self.start = start
        self.team = Team(start.plan, pod)
        self.spawned = False
        self.fatal: Failure | None = None
        self._alive: dict[int, int | None] = {}  # ranks by PID; None for a wrapper
        self._failures: dict[int | None, Failure] = {}  # by rank
        self._exiting: dict[int | None, Failure] = {}  # announced, by rank; the exit tells more
        self._caught: dict[int | None, Failure] = {}  # by rank; fatal, unless it exits with 0
        self._failed_at: float | None = None
        self._stops = processes.Stops()
        self._terminated = False
        self._output_at = time.monotonic()
        self._collective_at: float | None = None

    @property
    def ended(self) -> bool:
        return self.spawned and not self._alive

    @property
    def failed(self) -> bool:
        return self._failed_at is not None

    @property
    def hang_timeout(self) -> float | None:
        return self.team.plan.knobs.hang_timeout

    def continues_in(self, plan: Plan) -> bool:
        first = self.start.plan
        begun = first.group.attempt if first.group else first.number
        return (plan.group.attempt if plan.group else plan.number) == begun

    def order(self, local_ranks: tuple[int, ...]) -> Start:
        """Start these workers again, with the ranks that they had, under the current Plan."""
        now = self.team.plan
        plan = dataclasses.replace(self.start.plan, number=now.number, group=now.group)
        return Start(plan, self.start.node_rank, local_ranks, self.team.surplus)

    def note(
        self, message: Spawned | Exited | Exiting | Raised | Doomed | Activity | StoreDied
    ) -> None:
        if message.plan < self.start.plan.number:
            return
        match message:
            case Spawned():
                self._note_spawn(message)
            case Activity(collective=True):
                self._collective_at = time.monotonic()
            case Activity():
                self._output_at = time.monotonic()
            case Raised():
                failure = failures.from_exception(message.rank, message.summary, message.traceback)
                if not self._empty_seat(failure, _EXIT_SECONDS):
                    self._failures[message.rank] = failure
                    self._fail_at(time.monotonic() + _EXIT_SECONDS)
            case Doomed() if message.rank not in self.team.surplus:
                self._note_doom(message)
            case Exiting() if message.rank in self._alive.values():
                failure = failures.from_exit(message.rank, message.code, message.reason)
                if not self._empty_seat(failure, _EXIT_SECONDS):
                    self._exiting[message.rank] = failure
            case Exited() if message.pid in self._alive:
                self._note_exit(message)
            case StoreDied() if not (self.ended or self.team.plan.group):
                # Whoever looks for it would wait. A group's workers have stores of their own.
                self.fail(failures.from_own_exit("the rendezvous store", message.code))

    def _note_spawn(self, message: Spawned) -> None:
        self.spawned = True
        self._alive.update(zip(message.pids, message.ranks or [None], strict=True))
        for seat in zip(message.local_ranks, message.pids, message.ranks, strict=False):
            self.team.fill(*seat, born=message.plan)
        if self._terminated:  # a launcher was forking these at the time
            for pid in message.pids:
                processes.send_signal(pid, signal.SIGTERM)

    def _note_doom(self, message: Doomed) -> None:
        failure = failures.from_fatal(message.rank, message.summary, message.traceback)
        if message.certain:
            self.fatal = self.fatal or failure
        else:
            self._caught[message.rank if message.rank in self._alive.values() else None] = failure

    def _note_exit(self, message: Exited) -> None:
        rank = self._alive[message.pid]
        if (caught := self._caught.pop(rank, None)) and message.code:
            self.fatal = self.fatal or caught
        failure = failures.from_exit(rank, message.code, message.stderr)
        if announced := self._exiting.pop(rank, None):
            failure = dataclasses.replace(failure, time=announced.time)
        # While the group stands, nothing has cause to exit, even with 0.
        if not self._empty_seat(failure) and (message.code or self.team.regroups):
            self.fail(failure)
        del self._alive[message.pid]

    def _empty_seat(self, failure: Failure, patience: float = 0.0) -> bool:
        """True if the failure costs only that worker, and not the attempt."""
        if failure.rank is None or not (self.team.regroups or failure.rank in self.team.surplus):
            return False
        for pid, rank in self._alive.items():
            if rank == failure.rank:
                self.team.empty(pid, failure, patience)
        return True

    def fail(self, failure: Failure) -> None:
        self._failures.setdefault(failure.rank, failure)
        self._fail_at(time.monotonic())

    def lose_launcher(self, failure: Failure) -> None:
        """Workers die with their launcher, and nobody is left to report it."""
        if not self.ended or self.team.regroups:
            self.fail(failure)
        self.spawned = True
        self._alive.clear()

    def inspect(self, tree: list[processes.Process]) -> None:
        """Look for what no process would report of itself."""
        if self.ended:
            return
        nodes = str(len(self.start.plan.pods))
        for process in self._stops.lasting(tree):
            failure = failures.from_stop(process.pid, self._rank_above(process, tree), process.name)
            if not self._empty_seat(failure):
                self.fail(failure)
        # Under a wrapper, a torchrun that we did not catch could train each pod on its own.
        if set(self._alive.values()) == {None}:
            for process in tree:
                if (seen := process.environment().get("GROUP_WORLD_SIZE", nodes)) != nodes:
                    summary = (
                        f"a torchrun out of Trimtab's reach formed a group of {seen} nodes, not "
                        f"{nodes}: drop its rendezvous flags, or keep $PYTHONPATH when setting it"
                    )
                    self.fail(Failure(Cause.COMMAND, summary, time=time.time()))

    def _rank_above(self, process: processes.Process, tree: list[processes.Process]) -> int | None:
        """Of the worker that this is, or descends from."""
        parents, pid = {each.pid: each.parent for each in tree}, process.pid
        while pid in parents and pid not in self._alive:
            pid = parents[pid]
        return self._alive.get(pid)

    def terminate(self, nested_launchers: list[int]) -> None:
        """Send SIGTERM once: to a script, a second one may mean "stop saving"."""
        if self._terminated:
            return
        self._terminated = True
        for pid in nested_launchers:
            processes.send_signal(pid, signal.SIGTERM)
        for pid, rank in self._alive.items():
            # A shell passes no signal on, so one that runs the script itself is signalled with it.
            whole_group = rank is None and not nested_launchers
            processes.send_signal(-pid if whole_group else pid, signal.SIGTERM)

    def report(self) -> Report:
        report, limit = self.team.amend(self._report()), self.hang_timeout
        return dataclasses.replace(report, silent=bool(limit and report.quiet_seconds >= limit))

    def _report(self) -> Report:
        now, plan = time.monotonic(), self.team.plan.number
        known = self._exiting | self._failures
        first = min(known.values(), key=lambda each: each.precedence, default=None)
        if self._failed_at is not None and self._failed_at <= now:
            return Report(plan, State.FAILED, failure=first, failed_seconds=now - self._failed_at)
        if not self.spawned:
            return Report(plan, State.STARTING, stalled_seconds=now - self._output_at)
        if self.ended and not (self._failures or self.team.regroups):
            return Report(plan, State.SUCCEEDED)
        collective_at = self._collective_at or self._output_at
        wrote_until = self._output_at + messages.ACTIVITY_SECONDS  # for all that we were told
        return Report(
            plan,
            State.RUNNING,
            failure=first,
            quiet_seconds=max(now - max(wrote_until, collective_at), 0.0),
            stalled_seconds=now - collective_at,
        )

    def _fail_at(self, when: float) -> None:
        self._failed_at = min(when, self._failed_at or when)

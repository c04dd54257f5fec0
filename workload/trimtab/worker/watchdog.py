"""Time what a worker is doing, and say when that has taken too long.

Each kind of work has its own limit and history, so that a long evaluation is not taken for a hang.
The training thread writes; the session's thread reads.
"""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trimtab.protocol import Pace

_HISTORY_FACTOR = 10  # times the longest seen lately
_HISTORY_LENGTH = 200
_STEP_SECONDS = 60.0
_SLOW_SECONDS = 1800.0
_REACH_SECONDS = 15.0
_BROKEN_SECONDS = 1.0  # doubled, it is how long a broken group waits to learn of a death


class WatchdogPhase(enum.Enum):
    """The kinds of work that are timed apart."""

    START = enum.auto()  # a process's first step, which may compile
    RESHAPED = enum.auto()  # the first step in a new group, which may compile again
    STEP = enum.auto()
    BETWEEN = enum.auto()  # the script's own code, outside any step
    EVALUATE = enum.auto()
    SAVE = enum.auto()
    RESTORE = enum.auto()  # state comes from peers or from a checkpoint
    REACH = enum.auto()  # connecting to the store of a new group
    BROKEN = enum.auto()  # the group has failed, and the next Plan is awaited
    IDLE = enum.auto()  # no limit applies


@dataclass(frozen=True)
class _CurrentPhase:
    phase: WatchdogPhase
    since: float  # on the monotonic clock
    waiting: bool = False  # for its peers


class Watchdog:
    """Compares the time in the current phase with that phase's limit."""

    def __init__(self) -> None:
        self.timeout: float | None = None  # the user's hangTimeout
        self._current = _CurrentPhase(WatchdogPhase.IDLE, time.monotonic())
        self._ticked = 0.0
        # A host that blocks on its GPU cannot tick, and the GPU may be waiting for its peers.
        self.awaits_peers: Callable[[], bool] = lambda: False
        self._history = {phase: deque[float](maxlen=_HISTORY_LENGTH) for phase in WatchdogPhase}

    def enter(self, phase: WatchdogPhase, waiting: bool = False) -> None:
        """End the current phase and begin this one. `waiting` means for peers, not for own work."""
        current, now = self._current, time.monotonic()
        # A GPU's steps are spent mostly in waiting. A start's waits are others' work.
        if not current.waiting or current.phase is WatchdogPhase.STEP:
            self._history[current.phase].append(now - current.since)
        self._current = _CurrentPhase(phase, now, waiting)

    def tick(self) -> None:
        """Show that the training thread is still waiting, and not hung somewhere in its wait."""
        self._ticked = time.monotonic()

    @contextlib.contextmanager
    def during(self, phase: WatchdogPhase | None = None, waiting: bool = False) -> Iterator[None]:
        """Enter a phase, or wait for peers in the current one; then go back."""
        before = self._current
        self.enter(phase or before.phase, waiting)
        try:
            yield
        finally:
            self.enter(before.phase, before.waiting)

    def read(self) -> tuple[Pace, float, float]:
        """Return the pace, the seconds until it could worsen, and the heartbeat timeout.

        That timeout is the seconds of silence after which the agent takes the worker for hung.
        """
        current = self._current
        elapsed, limit = time.monotonic() - current.since, self._limit(current.phase)
        step_limit = self._limit(WatchdogPhase.STEP)
        silence_limit = max(limit, step_limit)
        thresholds = [(limit, Pace.LATE)]
        if current.waiting:
            thresholds = [(min(step_limit, limit) / 2, Pace.WAITING), (2 * limit, Pace.STUCK)]
            thresholds.append((max(self._ticked - current.since, 0.0) + silence_limit, Pace.LATE))
        pace = next((pace for at, pace in reversed(thresholds) if elapsed >= at), Pace.FINE)
        if pace is Pace.LATE and self.awaits_peers():
            pace = Pace.STUCK if elapsed >= 2 * limit else Pace.WAITING
        due = min((at - elapsed for at, _ in thresholds if at > elapsed), default=math.inf)
        return pace, due, min(silence_limit, 2**31)

    def _limit(self, phase: WatchdogPhase) -> float:
        """Return the seconds that a phase may take."""
        match phase:
            case WatchdogPhase.STEP:
                return self.timeout or max(_STEP_SECONDS, self._learnt_limit(phase))
            case WatchdogPhase.RESHAPED:
                return max(self._limit(WatchdogPhase.STEP), self._learnt_limit(WatchdogPhase.START))
            case WatchdogPhase.BETWEEN if self.timeout:
                return self.timeout
            case WatchdogPhase.REACH:
                return _REACH_SECONDS
            case WatchdogPhase.BROKEN:
                return _BROKEN_SECONDS
            case WatchdogPhase.IDLE:
                return math.inf
        return max(self.timeout or 0, _SLOW_SECONDS, self._learnt_limit(phase))

    def _learnt_limit(self, phase: WatchdogPhase) -> float:
        return _HISTORY_FACTOR * max(tuple(self._history[phase]), default=0.0)

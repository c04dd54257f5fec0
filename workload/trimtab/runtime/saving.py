"""A rank's part in the checkpoints of the Elastic and Managed loops, which each extend it."""

from __future__ import annotations

from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.checkpoint.manifest import Ending
from trimtab.state.capture import Capture
from trimtab.state.training_state import TrainingState
from trimtab.worker.session import Session
from trimtab.worker.watchdog import WatchdogPhase


class StateSaver:
    """Saves a `TrainingState`, and tracks which step is safely stored.

    If the job has nowhere to save, `checkpoints` is None and every method does nothing.
    """

    def __init__(
        self, checkpoints: Checkpointer | None, state: TrainingState, session: Session
    ) -> None:
        self.checkpoints, self._state, self.session = checkpoints, state, session
        self.saved_step = 0  # a step that all ranks know to be saved
        self.ending: Ending | None = None  # how the loop has ended, which its last save records

    @property
    def has_unsaved_steps(self) -> bool:
        """Whether steps would be lost if the script ended now. It must then not exit with 0."""
        return bool(self.checkpoints) and self._state.step > self.saved_step

    def begin_loop(self, total: int, rank: int) -> None:
        """Claim the folder again, since the end of an earlier loop may have released it."""
        if self.checkpoints:
            self.checkpoints.hold(rank)
            self.checkpoints.record_loop(total)

    def end_loop(self) -> None:
        """Wait for the loop's last save. On rank 0, raise if it failed. This is no collective."""
        if self.checkpoints:
            with self.session.watchdog.during(WatchdogPhase.SAVE):
                self.checkpoints.wait()
            self.session.update_report()  # with the save's outcome
            if self.checkpoints.require_last_save() == self._state.step:
                self.saved_step = self._state.step
            self.checkpoints.release()

    def abandon(self) -> None:
        """Stop waiting for other ranks' parts of the save in flight, since a rank may be dead."""
        if self.checkpoints:
            self.checkpoints.abandon()

    def _capture(self, rank: int) -> Capture:
        return self._state.capture()

    def _write(
        self, rank: int, world: int, plan: int, nonce: int, request: int, ending: Ending | None
    ) -> None:
        if self.checkpoints:
            with self.session.watchdog.during(WatchdogPhase.SAVE):
                capture = self._capture(rank)
                self.checkpoints.save(capture, rank, world, plan, nonce, request, ending)

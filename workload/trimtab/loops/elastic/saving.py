"""Checkpoints in a group that may break. `ElasticManager` and `GroupMember` call this.

A loop's last save is begun by the group that ends the loop, and again by each new group until one
has completed it. Until then the leader is not done, and so the job cannot succeed.
"""

from __future__ import annotations

import dataclasses
import logging

from trimtab.checkpoint.manifest import Ending
from trimtab.checkpoint.markers import new_nonce
from trimtab.distributed.communicator import Communicator
from trimtab.loops.elastic.rendezvous import Rendezvous
from trimtab.loops.elastic.replica import Replica
from trimtab.loops.elastic.state_sync import ENDINGS, StateSync
from trimtab.runtime.saving import StateSaver
from trimtab.state.capture import Capture

log = logging.getLogger(__name__)


class ElasticSaver(StateSaver):
    """A worker's part in the checkpoints of its current group."""

    def __init__(self, rendezvous: Rendezvous, replica: Replica) -> None:
        super().__init__(replica.checkpoints, replica.state, rendezvous.session)
        self._rendezvous, self._replica, self._finishing = rendezvous, replica, False
        self.reports = False  # only a group's rank 0 learns what became of its saves
        self._ended_in: Communicator | None = None  # the group that has begun the last save
        self._nonce = 0  # the group's latest
        rendezvous.session.saves = lambda: (
            self.checkpoints.saves() if self.checkpoints and self.reports else None
        )
        rendezvous.on_break = self.abandon

    @property
    def busy(self) -> bool:
        """Whether a save is being written."""
        return bool(self.checkpoints and self.checkpoints.busy)

    @property
    def pending_ending(self) -> Ending | None:
        """How the loop has ended, if the current group has yet to save for that."""
        sound = self._replica.generation is not None
        return self.ending if sound and self._rendezvous.group is not self._ended_in else None

    def record_commit(self, nonce: int, last: bool) -> None:
        """Record that a step was committed, which may be the loop's last."""
        self._nonce, self.ending, self._ended_in = nonce, "total" if last else None, None

    def save(self, request: int = 0) -> None:
        """Start a save in the background. Every rank of the group calls it, at the same step."""
        self._save_in_group(request, self.ending)

    def stop(self, can_save: bool) -> None:
        """Record that the script has left its loop, and save if the group can."""
        self.ending = self.ending or ("sigterm" if self._rendezvous.told_to_stop else "break")
        if can_save and self.pending_ending and self.has_unsaved_steps:
            self.save()

    def save_after_sync(self, sync: StateSync) -> None:
        """Save if the group is paused, or a loop's last save is still due. Every rank calls it."""
        entries = sync.entries
        self._nonce, self.saved_step = entries[0].nonce, max(each.saved_step for each in entries)
        ending = ENDINGS[max(each.ending for each in entries)]
        wanted = ending or any(each.wants_save for each in entries)
        if wanted and sync.holders and self.has_unsaved_steps:
            self._save_in_group(0, ending)

    def save_alone(self, claim: int) -> None:
        """The job stops while its group is broken: the first survivor to make the claim saves."""
        checkpoints, replica = self.checkpoints, self._replica
        whole = replica.generation is not None and not replica.sharding.parts
        if checkpoints and whole and replica.state.step and checkpoints.markers.mark(claim):
            log.info("Saving step %d alone, since the job stops", replica.state.step)
            self.reports = True
            self._write(0, 1, self._rendezvous.plan.number, new_nonce(), request=0, ending=None)
            checkpoints.wait()
            checkpoints.markers.unmark(claim)

    def abandon(self) -> None:
        if not self._finishing:
            super().abandon()

    def finish(self) -> None:
        """Wait for the last save, which the exits of quicker peers must not cut short."""
        self._finishing = True
        if self.checkpoints:
            self.checkpoints.wait()

    def _capture(self, rank: int) -> Capture:
        """Every worker knows the positions of all streams, so rank 0 alone writes them."""
        capture = super()._capture(rank)
        return dataclasses.replace(capture, local={}) if rank else capture

    def _save_in_group(self, request: int, ending: Ending | None) -> None:
        group = self._rendezvous.group
        assert group
        if self.checkpoints:
            log.info("Saving step %d", self._state.step)
        self._write(
            group.rank, group.size, self._rendezvous.plan.number, self._nonce, request, ending
        )
        self._ended_in = group if ending else None
        if group.broken:  # it broke before there was a save to abandon
            self.abandon()

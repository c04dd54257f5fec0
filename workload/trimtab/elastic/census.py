"""What a new group does first: find the best state, give it to all, and choose a leader."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.comm.group import Group
from trimtab.elastic import transfer
from trimtab.elastic.replica import Replica

_NO_STATE = -1


@dataclass(frozen=True)
class Entry:
    """What one worker says of itself."""

    data: int  # a digest of what decides the samples of a step
    newcomer: int  # this is its first group
    leader: int
    done: int  # its script has ended
    witnessed: int  # steps up to the last that its script saw committed
    wants_save: int
    # Read from rank 0 alone:
    saved_step: int
    nonce: int
    # From its replica:
    step: int = _NO_STATE
    lineage: int = _NO_STATE
    pristine: int = 0


@dataclass(frozen=True)
class Census:
    entries: list[Entry]

    @property
    def leader(self) -> int | None:
        """One whose script has ended cannot take over: it has passed the leader's last duties."""
        ranks = range(len(self.entries))
        incumbents = (rank for rank in ranks if self.entries[rank].leader)
        return next(incumbents, next((r for r in ranks if not self.entries[r].done), None))

    @property
    def training_is_over(self) -> bool:
        """A script may `break` after a commit. Those that missed it had no chance to do so."""
        done = [each for each in self.entries if each.done]
        if not done or any(each.leader for each in done):
            return bool(done)
        last = max(each.step for each in done)
        return all(each.done or each.witnessed < last for each in self.entries)

    def holders(self) -> list[int]:
        """The ranks with a clean copy of the highest step."""
        best = max((each.step, each.lineage) for each in self.entries)
        ranks = [r for r, each in enumerate(self.entries) if (each.step, each.lineage) == best]
        return ranks if best[0] != _NO_STATE else []


def take(group: Group, own: Entry, replica: Replica, checkpoints: Checkpointer | None) -> Census:
    """Every rank calls it, and then holds the same state."""
    replica.confirm()
    census = _count(group, own, replica)
    if own.data != census.entries[next(iter(census.holders()), 0)].data:
        raise ValueError(
            "workers disagree about the dataset's length, global_batch_size, shuffle or seed"
        )
    if checkpoints and group.size > 1 and any(each.newcomer for each in census.entries):
        _check_shared_storage(group, checkpoints, census.entries[0].nonce)
    if not census.holders():
        first = next((rank for rank, each in enumerate(census.entries) if each.pristine), 0)
        if group.rank == first:
            _restore(replica, checkpoints)
        saved = checkpoints.saves().step if checkpoints else None
        own = dataclasses.replace(own, saved_step=_NO_STATE if saved is None else saved)
        census = _count(group, own, replica)
    holders = census.holders()
    if len(holders) < group.size:
        transfer.copy_state(group, replica, holders, census.entries[holders[0]].lineage)
    return census


def _count(group: Group, own: Entry, replica: Replica) -> Census:
    own = dataclasses.replace(own, pristine=replica.pristine)
    if replica.lineage is not None:
        own = dataclasses.replace(own, step=replica.state.step, lineage=replica.lineage)
    return Census([Entry(*row) for row in transfer.gather(group, dataclasses.astuple(own))])


def _restore(replica: Replica, checkpoints: Checkpointer | None) -> None:
    folder = checkpoints.newest() if checkpoints else None
    if folder is None and not replica.pristine:
        raise RuntimeError("every whole copy of the state was lost, and there is no checkpoint")
    with replica.changing(lineage=0):
        if checkpoints and folder:
            checkpoints.load(folder, replica.state)


def _check_shared_storage(group: Group, checkpoints: Checkpointer, nonce: int) -> None:
    marked = group.rank == 0 and checkpoints.mark(nonce)
    try:
        if transfer.gather(group, [marked])[0] == [0]:
            return
        seen = checkpoints.sees(nonce)
        transfer.gather(group, [seen])
    finally:
        if marked:
            checkpoints.unmark(nonce)
    if not seen:
        raise RuntimeError(
            "the checkpoint path is not shared: a file that rank 0 wrote there is not visible "
            "here. Mount one ReadWriteMany volume on it in every pod"
        )

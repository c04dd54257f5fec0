"""`trimtab.manage`, and the run that it returns."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.checkpoint.folder import CheckpointError
from trimtab.data import order
from trimtab.data.loader import Loader
from trimtab.managed.forward import ForwardTimer
from trimtab.managed.peers import Peers
from trimtab.managed.step import Feed, Step
from trimtab.protocol import Level
from trimtab.session.session import Session
from trimtab.session.stopwatch import Stopwatch
from trimtab.session.watch import Phase
from trimtab.state import TrainingState


def manage(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    dataset: Any,
    *,
    global_batch_size: int,
    state: Mapping[str, Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    micro_batch_size: int | None = None,
    num_workers: int = 0,
    checkpoint_path: str | os.PathLike[str] | None = None,
) -> Run:
    """Hand data loading and checkpoints to Trimtab, and load the newest. Every rank calls it.

    `model` is already under DDP or FSDP2, and `dataset` is map-style. `state` holds whatever else
    has a `state_dict`. A micro-batch is by default a rank's whole share. A TrainingJob's
    `checkpoint.path` wins over `checkpoint_path`.
    """
    peers = Peers()
    peers.require_data_parallel(model)
    if micro_batch_size is not None:
        order.require_at_least(1, micro_batch_size=micro_batch_size)
    training_state = TrainingState(model, optimizer, state or {})
    loader = Loader(
        dataset,
        global_batch_size,
        collate_fn=collate_fn,
        shuffle=shuffle,
        seed=seed,
        num_workers=num_workers,
        device=next(model.parameters()).device,
    )
    session = Session(Level.MANAGED)
    path = session.checkpoint_path or checkpoint_path
    settings = repr((len(dataset), global_batch_size, shuffle, seed, micro_batch_size, bool(path)))
    if peers.add([peers.broadcast(settings) != settings])[0]:
        raise ValueError(
            "all ranks must pass manage() the same dataset, global_batch_size, shuffle, seed, "
            "micro_batch_size and checkpoint_path"
        )
    checkpoints = Checkpointer(os.fspath(path), lambda: session.knobs) if path else None
    return Run(model, training_state, Feed(loader, peers, micro_batch_size), session, checkpoints)


class Run:
    """This rank's part in a job. Made by `manage`."""

    def __init__(
        self,
        model: nn.Module,
        state: TrainingState,
        feed: Feed,
        session: Session,
        checkpoints: Checkpointer | None,
    ) -> None:
        self._model, self._state, self._feed, self._peers = model, state, feed, feed.peers
        self._session, self._watch, self._checkpoints = session, session.watch, checkpoints
        self._plan, self._nonce = self._peers.broadcast([session.worker.born, secrets.randbits(64)])
        self._save_wanted = self._unsaved = False
        self._stopwatch = Stopwatch(feed.loader.device)
        self._timer = ForwardTimer(model, self._stopwatch)
        session.timing = self._stopwatch.read
        if checkpoints:
            if self.is_leader:
                session.saves = checkpoints.saves
            self._watch.enter(Phase.RESTORE)
            self._require_shared_storage(checkpoints)
            self._resume(checkpoints)
        self._watch.enter(Phase.START)
        session.step = state.step
        session.announce(leader=self.is_leader)

    @property
    def is_leader(self) -> bool:
        return self._peers.rank == 0

    def steps(self, total: int) -> Iterator[Step]:
        """Offer steps until the job has done `total`, counted from its very start.

        A step counts once the loop's body has ended. On SIGTERM this saves, and exits with 143.
        """
        phase, step = Phase.START, None
        samples = sum(size or 1 for size in self._feed.sizes()[self._peers.rank])  # with stand-ins
        try:
            while self._cross_boundary(last=self._state.step >= total):
                self._watch.enter(phase)
                step = Step(self._state.step, self._feed, self._model, self._watch, self._timer)
                yield step
                if not step._finished:
                    raise RuntimeError(
                        "a step ended before its last micro-batch: samples were lost"
                    )
                self._session.step = self._state.step = step.number + 1
                self._stopwatch.lap(samples)
                phase, self._unsaved = Phase.STEP, True
        finally:
            if self._checkpoints and step and step._started and not step._finished:
                self._checkpoints.abandon()  # most likely a peer has died
            self._watch.enter(Phase.SAVE)  # what scripts do next, and it may take long

    def checkpoint(self) -> None:
        """Ask for a checkpoint at the end of this step. One rank's asking is enough."""
        if not self._checkpoints:
            raise RuntimeError("there is nowhere to save: set checkpoint_path or checkpoint.path")
        self._save_wanted = True

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """A block that may take longer than `hangTimeout`."""
        return self._watch.during(Phase.EVALUATE)

    def _require_shared_storage(self, checkpoints: Checkpointer) -> None:
        if not self._peers.broadcast(self.is_leader and checkpoints.mark(self._nonce)):
            return
        (blind,) = self._peers.add([not checkpoints.sees(self._nonce)])
        if self.is_leader:
            checkpoints.unmark(self._nonce)
        if blind:
            raise CheckpointError(
                f"{blind:.0f} of {self._peers.world} ranks do not see what rank 0 writes to the "
                "checkpoint folder: put it on storage that all share"
            )

    def _resume(self, checkpoints: Checkpointer) -> None:
        folder = problem = None
        if self.is_leader:
            try:
                folder = checkpoints.newest()
            except CheckpointError as error:
                problem = str(error)
        folder, problem = self._peers.broadcast([folder, problem])
        if problem:
            raise CheckpointError(problem)
        if folder:
            checkpoints.load(folder, self._state)

    def _cross_boundary(self, last: bool) -> bool:
        """Agree on whether to save and whether to stop, and do so. True to train on."""
        checkpoints, peers = self._checkpoints, self._peers
        chief = checkpoints if self.is_leader else None
        wanted, self._save_wanted = self._save_wanted or bool(chief and chief.due()), False
        self._watch.enter(Phase.BETWEEN, waiting=True)
        votes = [self._session.terminated, wanted, chief.requested() if chief else 0]
        terminated, askers, request = map(int, peers.add(votes))
        leaving = last or terminated
        if checkpoints and (askers or request or (leaving and self._unsaved)):
            self._watch.enter(Phase.SAVE)
            checkpoints.save(
                self._state.capture(),
                plan=self._plan,
                nonce=self._nonce,
                rank=peers.rank,
                world=peers.world,
                request=request,
            )
            self._unsaved = False
        if checkpoints and leaving:
            self._watch.enter(Phase.SAVE)
            checkpoints.wait()
            self._session.announce()
            peers.add([0])  # or the first rank to exit would get the others killed as they write
        if terminated:
            raise SystemExit(128 + signal.SIGTERM)
        return not last

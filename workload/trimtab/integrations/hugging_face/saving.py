"""Save and resume through the Trainer's own code, in its own format. Every rank makes each call.

The saves that Trimtab adds go to a folder of their own, and callbacks do not hear of them. So they
displace none of the Trainer's, and cannot become its best model.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.checkpoint.folder import CheckpointError
from trimtab.checkpoint.interval import automatic_interval
from trimtab.integrations.hugging_face import folders, limits
from trimtab.integrations.hugging_face.patching import replaced
from trimtab.managed.peers import Peers
from trimtab.protocol import Saves
from trimtab.session.session import Session

log = logging.getLogger(__name__)

_OWN_FOLDER = "_trimtab"  # push_to_hub leaves out what begins with an underscore
_BACKOFF_SECONDS = 2.0, 120.0  # before a request is tried again: at first, and at most
_MAX_REASON_CHARS = 500


class Saver:
    def __init__(self, trainer: Any, session: Session, peers: Peers) -> None:
        self._trainer, self._session, self._peers = trainer, session, peers
        self._write = trainer._save_checkpoint
        self._output = Path(trainer.args.output_dir).resolve()
        self._root = Path(session.checkpoint_path or self._output).resolve()
        # Anywhere else, the Trainer's own may be on a pod's disk, or be another job's.
        self._adopts = self._output.is_relative_to(self._root) and not trainer.args.save_only_model
        self._saves = Saves()
        self._since, self._backoff, self._retry_at = time.monotonic(), 0.0, 0.0
        self._cost: float | None = None
        self.unsaved = False  # something has happened since the newest checkpoint
        self.stopped = False  # a callback had ended the training that is resumed
        if peers.rank == 0:
            session.saves = lambda: self._saves

    def find(self, asked: Any) -> str | None:
        """The folder to resume from. What the script `asked` for counts until there is one."""
        self._require_shared_storage()
        answer: list[Any] = [None, False, ""]
        if self._peers.rank == 0:
            try:
                folder, answer[1] = self._newest() or (self._given(asked), False)
                answer[0] = folder and str(folder)
            except (CheckpointError, OSError) as error:
                answer[2] = str(error)
        path, self.stopped, problem = self._peers.broadcast(answer)
        if problem:
            raise CheckpointError(problem)
        return str(path) if path else None

    def votes(self) -> list[float]:
        """Whether a save is due, and the request that it would answer. Rank 0 alone says."""
        knobs, now = self._session.knobs, time.monotonic()
        if self._peers.rank or now < self._retry_at:
            return [0, 0]
        if (interval := knobs.checkpoint_interval) is None:
            history = (knobs.failures, time.time() - knobs.started) if knobs.started else (0, 0.0)
            interval = automatic_interval(self._cost, *history)
        request = knobs.checkpoint_request
        return [now - self._since >= interval, 0 if request == self._saves.request else request]

    def save(self, request: int) -> None:
        """One that the Trainer did not plan. If it fails, training goes on."""
        if self.unsaved:
            trainer, root = self._trainer, self._root / _OWN_FOLDER
            plain = {"save_only_model": False, "push_to_hub": False}
            plain["save_strategy"] = type(trainer.args.save_strategy)("no")
            with (
                replaced(trainer.args, **plain),
                replaced(trainer, _get_output_dir=lambda trial: str(root)),
            ):
                write = lambda: self._write(trainer.model_wrapped, None)  # noqa: E731
                # Where ranks save together, one that gave up would leave the others waiting.
                forgiven = () if limits.parallelism(trainer) else (Exception,)
                self._save(root, write, self._session.knobs.checkpoint_keep, forgiven)
        if not self.unsaved:
            self._update(request=request or self._saves.request)
        self._session.announce()

    def save_as_planned(self, write: Callable[[], None]) -> None:
        """One of the Trainer's own. Its errors are the script's, as ever."""
        if self._adopts:
            self._save(self._output, write, self._trainer.args.save_total_limit, forgiven=())
        else:
            write()
            self._peers.add([0])  # or the wait for rank 0 would count as part of the next step

    def _save(
        self,
        root: Path,
        write: Callable[[], None],
        keep: int | None,
        forgiven: tuple[type[Exception], ...],
    ) -> None:
        trainer, leader, began = self._trainer, self._peers.rank == 0, time.monotonic()
        state, folder = trainer.state, root / f"checkpoint-{trainer.state.global_step}"
        stopped = trainer.control.should_training_stop and state.global_step < state.max_steps

        def attempt(action: Callable[[], None], takes_part: bool) -> str:
            problem = ""
            try:
                if takes_part:
                    action()
            except forgiven as error:
                problem = (str(error) or type(error).__name__)[:_MAX_REASON_CHARS]
            (failed,) = self._peers.add([bool(problem)])
            return problem or ("another rank could not write its part" if failed else "")

        # The Trainer would rotate before the other ranks are done, and count half-written folders.
        with replaced(trainer.args, save_total_limit=None), _own_names(trainer.model):
            problem = attempt(lambda: folders.begin(folder), leader) or attempt(write, True)
        problem = problem or attempt(lambda: folders.seal(folder, stopped), leader)
        with contextlib.suppress(OSError):
            if leader and problem:
                folders.abandon(folder)
            elif leader:
                folders.rotate(folder, keep, state.best_model_checkpoint)
        self._peers.add([0])
        self._conclude(folder, problem, time.monotonic() - began)

    def _conclude(self, folder: Path, problem: str, seconds: float) -> None:
        step, (shortest, longest) = folders.step_of(folder), _BACKOFF_SECONDS
        self._backoff = min(max(2 * self._backoff, shortest), longest) if problem else 0.0
        self._since = time.monotonic()
        self._retry_at = self._since + self._backoff
        if problem:
            log.warning("The checkpoint of step %d failed: %s", step, problem)
            self._update(problem=f"step {step}: {problem}")
        else:
            self._cost, self.unsaved = seconds, False
            self._update(step=step, path=str(folder), problem="")

    def _newest(self) -> tuple[Path, bool] | None:
        reasons: list[str] = []

        def on_skip(reason: str) -> None:
            log.warning("Passing over a checkpoint: %s", reason)
            reasons.append(reason)
            self._update(skipped="; ".join(reasons)[:_MAX_REASON_CHARS])

        roots = [self._output] * self._adopts + [self._root / _OWN_FOLDER]
        if found := folders.newest(roots, on_skip):
            self._update(step=folders.step_of(found[0]), path=str(found[0]))
        return found

    def _given(self, asked: Any) -> Path | None:
        if asked is True:
            return folders.newest_foreign(self._output)
        # Scripts pass what get_last_checkpoint found, and that may be the half-written one.
        return Path(asked) if asked and not (Path(asked) / folders.UNFINISHED).exists() else None

    def _require_shared_storage(self) -> None:
        peers, storage = self._peers, Checkpointer(str(self._root), lambda: self._session.knobs)
        nonce = peers.broadcast(secrets.randbits(64))
        if not peers.broadcast(peers.rank == 0 and storage.mark(nonce)):
            return
        (blind,) = peers.add([not storage.sees(nonce)])
        if peers.rank == 0:
            storage.unmark(nonce)
        if blind:
            raise CheckpointError(
                f"{blind:.0f} of {peers.world} ranks do not see what rank 0 writes to "
                f"{self._root}: put checkpoint.path, or else output_dir, on storage that all share"
            )

    def _update(self, **changes: Any) -> None:
        self._saves = dataclasses.replace(self._saves, **changes)


def _own_names(model: Any) -> contextlib.AbstractContextManager[None]:
    """Some models are saved under the names of an older release, which the Trainer cannot load.

    It would only warn, and go on with the initial values of those weights, such as all experts'.
    """
    save = getattr(model, "save_pretrained", None)
    if not save or "save_original_format" not in inspect.signature(save).parameters:
        return contextlib.nullcontext()
    return replaced(model, save_pretrained=functools.partial(save, save_original_format=False))

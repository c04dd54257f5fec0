"""A Trainer's state between two steps, as a snapshot holds it. `TrainerSnapshots` calls this.

`TrainingState` has the tensors. The rest goes beside them as named bytes: `Progress` and the log
history from rank 0, and from each rank its generators and its `RankState`. All of it is made after
nearly every step, so nothing here communicates or grows slower as training goes on.
"""

from __future__ import annotations

import pickle
import sys
import zlib
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trimtab.loops.hugging_face import shaping
from trimtab.loops.hugging_face.attributes import added_attributes, overrides
from trimtab.state.training_state import TrainingState

PROGRESS, HISTORY, RANK, GENERATORS = "progress", "log_history", "rank/{}", "generators/{}"

# The fields of `TrainerState` that each start sets anew, or that go another way.
_NOT_PROGRESS = (
    "is_local_process_zero", "is_world_process_zero", "train_batch_size", "stateful_callbacks",
    "log_history",
)  # fmt: skip
_TOTALS = "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"
_RESUMING = (
    "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state",
    "_load_callback_state", "get_resumed_dataloader", "_init_training_state", "_run_epoch",
    "_inner_training_loop",
)  # fmt: skip
_PLAIN = int, float, str, list, tuple, dict, set, deque, torch.Tensor
_MAX_ATTRIBUTE_BYTES = 2**16  # A larger one is taken for data, which the script makes again.
_CHUNK = 64  # entries of the log history


def against_snapshots(trainer: Any) -> str:
    """Return why a snapshot could not hold the Trainer's state, or "". Wrap nothing first."""
    several_gpus = trainer.args.n_gpu > 1 or trainer.is_model_parallel
    reasons = {
        "it runs under FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        shaping.sharding_reason(trainer): not shaping.is_plain_fsdp2(trainer),
        "its model is quantized": getattr(trainer.model, "hf_quantizer", None),
        "it drives several GPUs from one process": several_gpus,
        "it sets auto_find_batch_size": trainer.args.auto_find_batch_size,
        shaping.steps_in_backward(trainer): True,
        **{f"it overrides {name}": overrides(trainer, name) for name in _RESUMING},
    }
    return next((reason for reason, holds in reasons.items() if reason and holds), "")


def against_optimizer(optimizer: Any) -> str:
    """Return why the optimizer that accelerate wraps rules snapshots out, or ""."""
    name = type(optimizer).__name__
    if callable(getattr(optimizer, "train", None)):  # as the schedule-free ones do
        return f"its optimizer, {name}, changes the weights outside its step"
    if type(optimizer).__module__.startswith(("bitsandbytes.", "torchao.")):
        return f"its optimizer, {name}, has quantized or paged state"
    return ""


def training_state(trainer: Any) -> TrainingState:
    """Return the tensors' part of a Trainer that is prepared for training."""
    extras = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    present = {name: each for name, each in extras.items() if each is not None}
    return TrainingState(trainer.model, trainer.optimizer.optimizer, present)


class Position(NamedTuple):
    """Where the next step's data lies. A stream, or a callback, may end an epoch at any step."""

    epoch: int = 0
    steps: int = 0  # taken in that epoch


@dataclass(frozen=True)
class Progress:
    """What is the same on all ranks."""

    request: tuple[Any, ...]  # where the script and the spec had asked to start
    world: int  # the full size
    ranks: int  # that took the snapshot
    position: Position
    stopped: bool  # a callback has ended the training
    seconds: float  # spent in `train`
    state: dict[str, Any]  # of `TrainerState`
    totals: dict[str, Any]  # the Trainer's sums for its losses


def state_fields(trainer: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(trainer.state).items() if name not in _NOT_PROGRESS}


def totals(trainer: Any) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _TOTALS}


class LogHistory:
    """Encodes a log history, and its older entries only once. Callbacks may amend the latest."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._last: Any = None  # entry in the chunks

    def encode(self, entries: list[Any]) -> bytes:
        done = len(self._chunks) * _CHUNK
        if done and not (len(entries) >= done and entries[done - 1] is self._last):
            self._chunks, done = [], 0  # the script has pruned it
        while len(entries) - done >= 2 * _CHUNK:
            self._chunks.append(zlib.compress(pickle.dumps(entries[done : done + _CHUNK])))
            done += _CHUNK
            self._last = entries[done - 1]
        return pickle.dumps((self._chunks, entries[done:]))

    @staticmethod
    def decode(data: bytes) -> list[Any]:
        chunks, latest = pickle.loads(data)
        older = (each for chunk in chunks for each in pickle.loads(zlib.decompress(chunk)))
        return [*older, *latest]


class RankState:
    """A rank's running loss and FLOPs, its stateful callbacks, and what a subclass keeps count of.

    Make it before the first step. An attribute that never changes is left as the script makes it.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial = {name: _small_pickle(each) for name, each in self._attributes().items()}

    def encode(self) -> bytes:
        trainer, changed = self._trainer, {}
        for name, value in self._attributes().items():
            initial = self._initial.get(name, b"")
            if initial is not None and (data := pickle.dumps(value)) != initial:
                changed[name] = data
        callbacks = [each.state() for each in self._callbacks()]
        return pickle.dumps((float(trainer._tr_loss), trainer.current_flos, callbacks, changed))

    def load(self, stored: Mapping[str, bytes], ranks: int) -> None:
        """Take this rank's state from a snapshot of so many `ranks`."""
        trainer, args = self._trainer, self._trainer.args
        own = stored[RANK.format(args.process_index % ranks)]
        loss, flops, callbacks, changed = pickle.loads(own)
        if ranks != args.world_size:  # The Trainer logs the ranks' mean loss, and all their FLOPs.
            states = [pickle.loads(stored[RANK.format(rank)]) for rank in range(ranks)]
            loss = sum(each[0] for each in states) / ranks
            flops = sum(each[1] for each in states) / args.world_size
        trainer._tr_loss.fill_(loss)
        trainer.current_flos = flops
        vars(trainer).update({name: pickle.loads(data) for name, data in changed.items()})
        # In place, since the script may hold a reference to a callback.
        for callback, saved in zip(self._callbacks(), callbacks, strict=True):
            kept = {k: v for k, v in saved.get("args", {}).items() if k in vars(callback)}
            for name, value in (kept | saved.get("attributes", {})).items():
                setattr(callback, name, value)

    def _attributes(self) -> dict[str, Any]:
        added = added_attributes(self._trainer)
        return {name: each for name, each in added.items() if isinstance(each, _PLAIN)}

    def _callbacks(self) -> list[Any]:
        stateful = sys.modules["transformers.trainer_callback"].ExportableState
        callbacks = self._trainer.callback_handler.callbacks
        # By name, since a resume from disk puts them in another order.
        found = (each for each in callbacks if isinstance(each, stateful))
        return sorted(found, key=lambda each: type(each).__name__)


def _small_pickle(value: Any) -> bytes | None:
    try:
        data = pickle.dumps(value)
    except Exception:  # such as a list of hooks
        return None
    return data if len(data) <= _MAX_ATTRIBUTE_BYTES else None

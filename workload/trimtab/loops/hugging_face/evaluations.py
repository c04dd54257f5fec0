"""Keep a restart from repeating an evaluation, or from skipping one. `TrainerLoop` calls this.

An evaluation is part of training: it moves early stopping and plateau schedules, and its loader
takes a number from the generator that dropout uses. The plain Trainer repeats `eval_on_start` at
every resume, and skips an epoch's evaluation if it resumes from a save of that epoch's last step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from trimtab.loops.hugging_face.starting import StartingPoint
from trimtab.patching import wrapped

Method = Callable[..., Any]
# What `_maybe_log_save_evaluate` takes from `_run_epoch`.
_PASSED_ON = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"


class ResumedEvaluations:
    """For a Trainer that goes on with its own run."""

    def __init__(self, trainer: Any, start: StartingPoint) -> None:
        self._trainer, self._start = trainer, start
        self._unfinished: int | None = None  # the epoch whose end is still to come

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(
            self._trainer,
            _evaluate=self._evaluate,
            _init_training_state=self._init_state,
            _run_epoch=self._run_epoch,
        )

    def _evaluate(self, original: Method, *arguments: Any, **named: Any) -> Any:
        """Only `eval_on_start` skips the scheduler."""
        return {} if named.get("skip_scheduler") else original(*arguments, **named)

    def _init_state(self, original: Method, *arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        if not (self._start.folder and self._lacks_evaluation()):
            return result
        self._unfinished = math.ceil(self._trainer.state.epoch) - 1
        return self._unfinished, 0

    def _lacks_evaluation(self) -> bool:
        state, args = self._trainer.state, self._trainer.args
        ended = self._start.stopped or state.global_step >= state.max_steps
        at_edge = ended or float(state.epoch).is_integer()
        due = at_edge and args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
        logged = (each for each in state.log_history if each.get("step") == state.global_step)
        return due and not any(name.startswith("eval_") for each in logged for name in each)

    def _run_epoch(self, original: Method, **named: Any) -> None:
        if named["epoch"] != self._unfinished:
            original(**named)
            return
        trainer = self._trainer
        trainer._load_rng_state(self._start.folder)
        trainer.control._new_step()  # The checkpoint has the flags of the step that it saved.
        ended = self._start.stopped or trainer.state.global_step >= trainer.state.max_steps
        trainer.control.should_training_stop = ended
        end_epoch = trainer.callback_handler.on_epoch_end
        trainer.control = end_epoch(trainer.args, trainer.state, trainer.control)
        passed_on = {name: named[name] for name in _PASSED_ON}
        trainer._maybe_log_save_evaluate(trainer._tr_loss, None, **passed_on)

"""Real ranks, forked from the tests' server, and Plans of our making."""

import dataclasses
import gc
import os
import signal

import pytest
import torch

import trimtab
from tests import ranks
from tests.loops.hugging_face import recipe
from trimtab.checkpoint import claim, runs, schedule
from trimtab.loops.hugging_face import loop, starting
from trimtab.pod import environment
from trimtab.protocol import AgentConfig, Knobs, Plan
from trimtab.protocol.tuning import Settings
from trimtab.worker.session import Session


def launch(world, function, *arguments):
    return ranks.launch(world, _in_rank, function, arguments, process_group=world > 1)


def _in_rank(function, arguments):
    if os.environ["WORLD_SIZE"] != "1":
        # A pod for each rank, as far as Trimtab can tell.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", OMP_NUM_THREADS="1")
    gc.freeze()
    function(*arguments)


class Job:
    """Runs a managed Trainer under a Plan. `at` maps steps to functions of this.

    `who` is its job's name, and after a slash the uid; without one, it runs as under plain python.
    It is the first Trainer of its script, unless it `follows` another.
    """

    def __init__(
        self,
        out,
        nodes=1,
        size=None,
        at=None,
        make=recipe.make,
        who=None,
        start_from=None,
        follows=False,
        **arguments,
    ):
        self._who, self._start_from, self._follows = who, start_from, follows
        self.plan = Plan(1, nodes=nodes, knobs=Knobs(settings=Settings(micro_batch_size=size)))
        self.steps, self.exit_code, self._at = [], None, at or {}
        self.trainer = make(out, **arguments)
        self.trainer.add_callback(recipe.AtStep(self._on_step))

    def train(self, *arguments):
        def connect(capabilities):
            self.level, self.session = capabilities.level, Session(capabilities)
            self.session.plan = self.plan
            return self.session

        handler = signal.getsignal(signal.SIGTERM)
        if not self._follows:
            forget_runs()
        with pytest.MonkeyPatch.context() as patch:
            if self._who:
                self._become_job(patch)
            patch.setattr(loop, "Session", connect)
            try:
                trimtab.manage_trainer(self.trainer).train(*arguments)
            except SystemExit as stop:
                self.exit_code = stop.code
            finally:
                signal.signal(signal.SIGTERM, handler)
        return self

    def _become_job(self, patch):
        name, _, uid = self._who.partition("/")
        start_from = self._start_from and str(self._start_from)
        job = {"namespace": "team", "name": name, "uid": uid}
        config = AgentConfig("", "", 0, "", checkpoint_start_from=start_from, **job)
        patch.setattr(environment, "read_config", lambda: config)
        patch.setattr(runs, "supervised", lambda: True)
        patch.setattr(starting, "supervised", lambda: True)

    def turn(self, **knobs):
        knobs = dataclasses.replace(self.session.knobs, **knobs)
        self.session.plan = dataclasses.replace(self.session.plan, knobs=knobs)

    def terminate(self):
        """Only the last rank gets the signal."""
        if self.trainer.args.process_index == self.trainer.args.world_size - 1:
            signal.raise_signal(signal.SIGTERM)

    def _on_step(self, step):
        self.steps.append(step)
        self._at.get(step, lambda _: None)(self)


def forget_runs():
    """As when the process ends."""
    for known in (
        runs._begun,
        starting._first_run,
        starting._last_start,
        schedule._resumes,
    ):
        known.clear()
    for root in list(claim._held):
        claim.release(root)


def outcome(trainer):
    history = trainer.state.log_history
    losses = {each["step"]: each["loss"] for each in history if "loss" in each}
    return {"weights": trainer.model.state_dict(), "losses": losses}


def plain(out, make=recipe.make, **arguments):
    (trainer := make(out, **arguments)).train()
    return outcome(trainer)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)

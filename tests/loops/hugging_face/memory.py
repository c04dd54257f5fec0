"""Trainers whose ranks keep snapshots with real agents' services, and crash without exiting."""

import contextlib
import dataclasses
import itertools
import os

import accelerate
import pytest
import torch
import transformers
from transformers.trainer_callback import ExportableState

from tests import ranks
from tests.loops.hugging_face import recipe
from tests.loops.hugging_face.ranks import Job
from tests.snapshots import pods
from trimtab.loops.hugging_face import snapshots
from trimtab.pod import ipc
from trimtab.protocol.snapshots import SnapshotKnobs
from trimtab.runtime import snapshots as runtime

attempts = itertools.count(2)  # Each start has a Plan of its own.
_TIMES = "runtime", "per_second"


class Crash(Exception):
    pass


class Crashes(transformers.TrainerCallback):
    """Raises at an event of a step, such as ("on_evaluate", 4), on all ranks."""

    def __init__(self, event, step):
        def crash(args, state, control, **_):
            if state.global_step == step:
                raise Crash

        setattr(self, event, crash)


class Attempt(Job):
    """One start of a job's script. `agents` is the folder of its `pods.Pod`s, one for each rank."""

    def __init__(self, agents, out, nodes, crash=None, **arguments):
        super().__init__(out, nodes, **{"who": "job/1"} | arguments)
        knobs = SnapshotKnobs(enabled=True, every_step=True)
        knobs = dataclasses.replace(self.plan.knobs, snapshots=knobs)
        self.plan = dataclasses.replace(self.plan, key=pods.KEY, knobs=knobs)
        self._socket = str(agents / f"agent-{ranks.rank()}")
        if crash:
            self.trainer.add_callback(Crashes(*crash))

    def train(self, *arguments):
        def connect(session, *rest):
            session.worker = dataclasses.replace(session.worker, born=next(attempts))
            self.snapshotter = runtime.Snapshotter(session, *rest)
            return self.snapshotter

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Crash):
            patch.setenv(ipc.SOCKET_VARIABLE, self._socket)
            patch.setattr(runtime, "supervised", lambda: True)
            patch.setattr(snapshots, "supervised", lambda: True)
            patch.setattr(snapshots, "Snapshotter", connect)
            super().train(*arguments)
        self.snapshotter._writer.wait()
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return self


class Noisy(recipe.Coupled):
    """In float64 throughout, which Llama is not, and with dropout."""

    def __init__(self):
        super().__init__(lambda model, hidden, labels, items: 0 * model.extra.sum())
        self.embed = torch.nn.Sequential(self.embed, torch.nn.Dropout(0.3))
        self.double()

    def forward(self, input_ids, labels, **named):
        return super().forward(input_ids, labels, **{"num_items_in_batch": 1} | named)


class Counts(transformers.TrainerCallback, ExportableState):
    """It starts from zero with each `train`, and draws a number as each epoch begins."""

    def on_train_begin(self, *_, **__):
        self.epochs = self.evaluations = 0

    def on_epoch_begin(self, *_, **__):
        self.epochs += 1
        torch.rand(())

    def on_evaluate(self, *_, **__):
        self.evaluations += 1

    def state(self):
        return {"args": {}, "attributes": dict(vars(self))}


def everything(trainer):
    """Return all that a resume must keep, apart from times."""
    state = trainer.state
    weights = {
        name: getattr(each, "full_tensor", each.detach)()
        for name, each in trainer.model.state_dict().items()
    }
    logs = [{k: v for k, v in each.items() if not k.endswith(_TIMES)} for each in state.log_history]
    callbacks = trainer.callback_handler.callbacks
    scaler = trainer.accelerator.scaler
    return {
        "weights": weights,
        "logs": logs,
        "best": [state.best_metric, state.best_global_step, bool(state.best_model_checkpoint)],
        "callbacks": [e.state()["attributes"] for e in callbacks if isinstance(e, ExportableState)],
        "scaler": scaler and scaler.state_dict(),
    }


def assert_exact(actual, expected, what=""):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9, msg=lambda it: f"{what}: {it}")


def allow_fsdp_on_cpus():
    """Accelerate drops its FSDP plugin unless it sees GPUs. Lift that, and leave all else real."""
    original = accelerate.state.AcceleratorState.__init__

    def init(self, *arguments, **named):
        original(self, *arguments, **named)
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # or every later Trainer would use FSDP
        if plugin := named.get("fsdp_plugin"):
            self.fsdp_plugin, self.distributed_type = plugin, accelerate.DistributedType.FSDP
            accelerate.PartialState._shared_state["distributed_type"] = self.distributed_type

    accelerate.state.AcceleratorState.__init__ = init

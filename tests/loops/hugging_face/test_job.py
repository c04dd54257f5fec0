"""The real Trainer under `trimtab run`: a new shape, a request for a checkpoint, and a kill."""

import re
import signal
from pathlib import Path

import pytest
import torch

from tests.local.runs import Run, write
from tests.loops.hugging_face import recipe
from tests.loops.hugging_face.ranks import assert_same
from trimtab.protocol.capabilities import Level
from trimtab_operator.api.status import Phase

pytestmark = pytest.mark.slow


def test_a_killed_job_resumes_and_ends_with_the_plain_trainers_weights(tmp_path):
    for step in (2, 4, 5):
        (tmp_path / f"hold-{step}").touch()
    spec = {"nodes": 2, "checkpoint": {"path": str(tmp_path / "model")}}
    spec["remediation"] = {"snapshots": "Disabled"}
    spec["tuning"] = {"microBatchSize": {"min": 3, "max": 4}, "loaderWorkers": {"min": 1, "max": 1}}
    with Run(tmp_path, ["python", recipe.__file__, "model"], **spec) as run:
        run.wait_for_output("from step [12], as batch 3 x accumulation 2 x world 2")
        (tmp_path / "hold-2").unlink()
        run.wait_for_output("step 4 done", count=2)
        run.process.send_signal(signal.SIGUSR1)
        run.wait_for_status(lambda status: status.checkpoint and status.checkpoint.requests)
        (tmp_path / "hold-4").unlink()
        run.wait_for_output("step 5 done", count=2)
        run.worker(1).kill()
        run.wait_for_status(lambda status: status.restarts > 1)
        (tmp_path / "hold-5").unlink()
        status = run.wait()
        assert run.wait_for_output(r"Training from step (\d+)")[1] in ("3", "4")
    assert (status.phase, status.level, status.step) == (Phase.SUCCEEDED, Level.MANAGED, 14)
    assert (status.checkpoint.step, status.checkpoint.answered) == (14, 1)
    assert (status.knobs.micro_batch_size, status.knobs.loader_workers) == (3, 1)
    # With a sum over tokens, and whole rounds, one rank with twice the batch takes the same steps.
    (trainer := recipe.job(tmp_path / "plain", per_device_train_batch_size=4)).train()
    assert_same(torch.load(tmp_path / "weights.pt"), trainer.model.state_dict())


TWO_TRAINERS = """
    import os, signal, torch, trimtab
    from pathlib import Path
    from tests.loops.hugging_face import recipe

    def die_once(step):
        if step == 4 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    trimtab.manage_trainer(recipe.make("model", max_steps=2)).train(False)
    saves = {"save_strategy": "steps", "save_steps": 3}
    second = recipe.job("model", callbacks=[recipe.AtStep(die_once)], **saves)
    trimtab.manage_trainer(second).train(False)
    torch.save(second.model.state_dict(), "weights.pt")
"""


def test_a_restart_resumes_each_of_two_trainers_although_they_ask_to_start_afresh(tmp_path):
    write(tmp_path / "train.py", TWO_TRAINERS)
    env = {"PYTHONPATH": Path(recipe.__file__).parents[3]}
    with Run(
        tmp_path, ["python", "train.py"], env=env, remediation={"snapshots": "Disabled"}
    ) as run:
        status = run.wait()
    assert (status.phase, status.step, status.checkpoint.step) == (Phase.SUCCEEDED, 14, 14)
    loads = [each.message for each in status.decisions if each.action == "LoadCheckpoint"]
    assert [each.rpartition("model/")[2] for each in loads] == [
        "_trimtab/checkpoint-2",
        "run-2/checkpoint-3",
    ]
    (trainer := recipe.job(tmp_path / "plain")).train()
    assert_same(torch.load(tmp_path / "weights.pt"), trainer.model.state_dict())


FROM_MEMORY = """
    import sys, trimtab
    from tests.loops.hugging_face import memory, recipe

    def make(out, fsdp, *callbacks):
        model = lambda: recipe.llama(attention_dropout=0.3).double()
        epochs = {"num_train_epochs": 2, "eval_strategy": "epoch", "logging_steps": 2}
        epochs["optim"] = "adamw_torch"
        return recipe.make(out, model, callbacks=callbacks, fsdp=fsdp, **epochs)

    memory.allow_fsdp_on_cpus()
    ended = {}
    for name in sys.argv[1:]:
        hold = recipe.AtStep(lambda step: recipe.hold(f"{name}-{step}"))
        trimtab.manage_trainer(trainer := make("model", name == "fsdp2", hold)).train()
        ended[name] = memory.everything(trainer)
    for name, actual in ended.items():
        (trainer := make("plain", name == "fsdp2")).train()
        expected = memory.everything(trainer)
        if name != sys.argv[-1]:  # It was loaded from its last checkpoint, which has no total loss.
            del actual["logs"][-1], expected["logs"][-1]
        memory.assert_exact(actual, expected, name)
        print(name, "is exact", flush=True)
"""


def test_trainers_go_on_from_memory_after_a_killed_worker_and_a_lost_pod(tmp_path):
    """An epoch has four steps. Step N is lost, since it is held before its snapshot."""
    write(tmp_path / "train.py", FROM_MEMORY)
    first, second = "ddp", "fsdp2"
    holds = [write(tmp_path / f"hold-{each}", "") for each in (f"{first}-4", f"{second}-5")]
    env = {"PYTHONPATH": Path(recipe.__file__).parents[3]}
    spec = {"nodes": 2, "spares": 1, "remediation": {"snapshots": "EveryStep"}}
    with Run(tmp_path, ["python", "train.py", first, second], env=env, **spec) as run:
        for hold, victim in zip(holds, (run.worker, run.agent), strict=True):
            step = hold.name.removeprefix("hold-")
            run.wait_for_output(f"step {step} done", count=2)
            taken = int(step[-1]) - 1
            run.wait_for_status(lambda it, taken=taken: it.snapshots and it.snapshots.step == taken)
            victim(0).kill()
            run.wait_for_output(f"step {step} done", count=4)
            hold.unlink()
        status = run.wait()
    assert status.phase is Phase.SUCCEEDED
    assert re.findall(r"Resuming from step (\d+), in memory", run.output) == ["3", "4"]
    assert run.output.count("is exact") == 4

"""A tiny Hugging Face Trainer under `manage_trainer`."""

import contextlib
import json
import os
import signal

import torch
import transformers

import trimtab
from tests import ranks
from tests.golden import training

STEPS = 6


class Dataset(training.Noisy):
    def __getitem__(self, index):
        return {"samples": super().__getitem__(index)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = training.Block().double()

    def forward(self, samples):
        return {"loss": (self.block(samples / training.SAMPLES) - samples.sin()).square().mean()}


class Witness(transformers.TrainerCallback):
    """Notes the steps. After the third, it can have the job `terminated` or training `stopped`."""

    def __init__(self, ending):
        self.ending, self.steps = ending, []

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if state.global_step == training.SAVED and self.ending == "terminated":
            signal.raise_signal(signal.SIGTERM)
        if state.global_step == training.SAVED and self.ending == "stopped":
            control.should_training_stop = True


def train(folder, seed, ending=None):
    """In a process of its own, since a Trainer leaves much behind."""
    out = folder.with_name(f"{folder.name}-outcome.json")
    folder.mkdir(parents=True, exist_ok=True)
    assert ranks.launch(1, _rank, folder, seed, ending, out, process_group=False) == [0]
    return json.loads(out.read_text())


def _rank(folder, seed, ending, out):
    os.chdir(folder)  # a checkpoint has the arguments, and so the folder's name
    torch.manual_seed(seed)
    arguments = transformers.TrainingArguments(
        ".",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=training.BATCH,
        optim="adamw_torch",
        learning_rate=0.05,
        adam_epsilon=0.01,
        save_strategy="no" if ending == "stopped" else "steps",
        save_steps=2,
        disable_tqdm=True,
        report_to="none",
    )
    model, witness = Model(), Witness(ending)
    trainer = transformers.Trainer(model, arguments, train_dataset=Dataset(), callbacks=[witness])
    with contextlib.suppress(SystemExit):
        trimtab.manage_trainer(trainer).train()
    weights = training.flat(model.state_dict())
    out.write_text(json.dumps({"steps": witness.steps, "weights": weights}))

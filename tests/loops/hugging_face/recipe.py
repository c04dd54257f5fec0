"""Tiny Trainers. As a script: `recipe.py OUT` trains one under Trimtab."""

import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from transformers import LlamaConfig, Trainer, TrainerCallback, TrainingArguments

import trimtab

SAMPLES, VOCABULARY = 37, 32
signals = []
# Plain SGD with no clipping, since Adam would hide a gradient of the wrong scale.
DEFAULTS = {
    "use_cpu": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 3,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": "none",
    "seed": 7,
}


class Sentences(torch.utils.data.Dataset):
    """Of unequal lengths, so that a wrong weight shows."""

    def __init__(self, noisy=False, length=SAMPLES):
        self.noisy, self.length = noisy, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        ids = torch.randint(1, VOCABULARY, (3 + index * 5 % 9,), generator=generator)
        if self.noisy:
            ids[1] = torch.randint(1, VOCABULARY, ())
        return {"input_ids": ids, "unused": "text"}


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Sentences()[index] for index in range(SAMPLES))


def collate(samples):
    assert all(each.keys() == {"input_ids"} for each in samples)
    ids = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in samples], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def mask_at_random(samples):
    batch = collate(samples)
    batch["labels"][:, 2:].masked_fill_(torch.rand(batch["labels"][:, 2:].shape) < 0.3, -100)
    return batch


class Mean(torch.nn.Module):
    """Its loss is a mean over the micro-batch's tokens."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, input_ids, labels):
        logits = self.head(self.dropout(self.embed(input_ids)))
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class Deaf(Mean):
    """It takes num_items_in_batch, and ignores it."""

    def forward(self, input_ids, labels, **_):
        return super().forward(input_ids, labels)


class Coupled(Mean):
    """A sum over tokens, divided as the Trainer expects, and a `term` of its own."""

    def __init__(self, term):
        super().__init__()
        self.term, self.passes, self.extra = term, 0, torch.nn.Parameter(torch.ones(8))
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, input_ids, labels, **named):
        hidden, items = self.embed(input_ids), named["num_items_in_batch"]
        logits = self.head(hidden).flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
        return {"loss": loss / items + self.term(self, hidden, labels, items)}


def llama(**config):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, **config, initializer_range=0.3)
    )


def make(out, model=llama, kind=Trainer, dataset=None, collator=collate, callbacks=(), **arguments):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    trainer = kind(
        model=model(),
        args=TrainingArguments(str(out), **DEFAULTS | arguments),
        train_dataset=Sentences() if dataset is None else dataset,
        eval_dataset=Sentences(length=4),
        data_collator=collator,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class AtStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **_):
        self.action(state.global_step)


def job(out, **arguments):
    whole_rounds = {"max_steps": 14, "dataloader_drop_last": True, "adam_epsilon": 1e-4}
    return make(out, optim="adamw_torch", learning_rate=0.01, **whole_rounds, **arguments)


def hold(step):
    """Wait for as long as the test keeps a file for this step, or until a SIGTERM."""
    print(f"step {step} done", flush=True)
    while Path(f"hold-{step}").exists() and not signals:
        time.sleep(0.05)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    trainer = job(sys.argv[1], callbacks=[AtStep(hold)], save_strategy="steps", save_steps=3)
    trimtab.manage_trainer(trainer).train()
    if trainer.is_world_process_zero():
        torch.save(trainer.model.state_dict(), "weights.pt")

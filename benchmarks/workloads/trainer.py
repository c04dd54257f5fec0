"""A small Llama under the Hugging Face Trainer, which resumes from its own checkpoints."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.journal import Journal

STEP_SECONDS = 0.1


class Steps(TrainerCallback):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        cpu = time.process_time()
        self._journal.add(rank=args.process_index, step=state.global_step, attempt=attempt, cpu=cpu)
        time.sleep(STEP_SECONDS)


def main(folder: Path) -> None:
    output = folder / "checkpoints"
    arguments = TrainingArguments(
        str(output), max_steps=100_000, save_steps=10, use_cpu=True, disable_tqdm=True
    )
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    tokens = torch.randint(256, (512, 32), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    callbacks: list[TrainerCallback] = [Steps(Journal(folder))]
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=data, callbacks=callbacks)
    saved = [each.parent for each in output.glob("*/trainer_state.json")]
    newest = max(saved, key=lambda each: int(each.name.rpartition("-")[2]), default=None)
    trainer.train(resume_from_checkpoint=str(newest) if newest else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A few steps on real SmolLM2-135M weights, which have 9 heads and 3 KV heads."""

import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from benchmarks.journal import Journal
from benchmarks.workloads.elastic import widths

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, TOKENS, FATAL_STEP = 10, 4, 48, 3


def main(folder: Path, loop: str) -> None:
    journal, model = (
        Journal(folder),
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
    )
    tokens = AutoTokenizer.from_pretrained(NAME)(topics["assignment"], return_tensors="pt")
    data = tokens.input_ids[0].unfold(0, TOKENS, TOKENS)[: BATCH * 5]
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    if loop == "plain":
        for number, text in enumerate(data.repeat(2, 1).split(BATCH)):
            optimizer.zero_grad()
            (loss := model(text, labels=text).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            journal.add(step=number, plain=loss.item())
        return
    run = trimtab.join(
        model, optimizer, data, global_batch_size=BATCH, shuffle=False, independent_samples=True
    )
    for step in run.steps(STEPS):
        with step:
            for text in step.micro_batches():
                step.backward(model(text, labels=text).loss)
            step.commit(max_grad_norm=1.0)
        if step.committed and run.is_leader:
            journal.add(step=step.number, trimtab=step.loss, widths=widths(run))
        if step.committed and step.number == FATAL_STEP and os.environ["RANK"] == "5":
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

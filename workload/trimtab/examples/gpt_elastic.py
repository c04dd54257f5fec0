"""Train the small GPT of `gpt_ddp` in Trimtab's Elastic loop.

The same file runs under plain `python`, under torchrun, and as a TrainingJob. As a TrainingJob it
loses no step when a worker or a node dies, and with `tensorParallel` the model is sharded.
"""

import argparse
import os
import time
from pathlib import Path

import torch

import trimtab
from trimtab.examples.gpt_ddp import GPT, load_text, pick_device

CONTEXT, HEADS = 64, 4


class Windows:
    """Every stretch of the text, from storage that takes a while to answer."""

    def __init__(self, text: torch.Tensor, latency: float) -> None:
        self._windows, self._latency = text.unfold(0, CONTEXT + 1, step=1), latency

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self._latency)
        return self._windows[index].long()


def splits(model: GPT, heads: int) -> list[trimtab.Split | trimtab.VocabularySplit]:
    head_size = model.tokens.embedding_dim // heads
    return [
        trimtab.Split("blocks.*", ["qkv"], "out", unit=head_size, sizes=["heads"], fused="stacked"),
        trimtab.Split("blocks.*", ["up"], "down"),
        trimtab.VocabularySplit("tokens", head="head"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="a file for the final weights")
    parser.add_argument("--data", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16, help="samples a step, on all workers")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep after each step")
    parser.add_argument("--latency", type=float, default=0, help="seconds to wait for each sample")
    parser.add_argument("--share-gpus", action="store_true", help="if there are too few for all")
    args = parser.parse_args()

    device = pick_device(args.share_gpus)
    torch.manual_seed(0)
    model = GPT(CONTEXT, args.width, layers=2, heads=HEADS).to(device, getattr(torch, args.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    run = trimtab.join(
        model,
        optimizer,
        Windows(load_text(args.data), args.latency),
        global_batch_size=args.batch,
        state={"lr": scheduler},
        independent_samples=True,  # a plain mean, so Trimtab may cut micro-batches anew
        splits=splits(model, HEADS),
    )
    print(f"pid {os.getpid()} has joined")
    for step in run.steps(args.steps):
        with step:
            for text in step.micro_batches():
                step.backward(model(text))
            step.commit(max_grad_norm=1.0)
        if step.committed and run.is_leader:
            print(f"step {step.number} loss {step.loss:.4f}")
        time.sleep(args.pause)
    weights = run.state_dict()
    if args.out and run.is_leader:
        torch.save(weights, args.out)


if __name__ == "__main__":
    main()

"""Train the small GPT of `gpt_ddp` at the Managed level: its own DDP, with Trimtab's loader.

It takes the same steps as `gpt_elastic`. torchrun can start it too.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trimtab
from trimtab.examples.gpt_ddp import GPT, load_text, pick_device
from trimtab.examples.gpt_elastic import CONTEXT, HEADS, Windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="a file for the final weights")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--latency", type=float, default=0, help="seconds to wait for each sample")
    args = parser.parse_args()

    device = pick_device()
    dist.init_process_group("gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:nccl")
    torch.manual_seed(0)
    model = DistributedDataParallel(GPT(CONTEXT, args.width, layers=2, heads=HEADS).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    texts = Windows(load_text(None), args.latency)
    run = trimtab.manage(
        model,
        optimizer,
        texts,
        global_batch_size=16,
        state={"lr": scheduler},
        independent_samples=True,
    )
    for step in run.steps(args.steps):
        for text in step.micro_batches():
            loss = model(text)
            step.scale(loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if run.is_leader:
            print(f"step {step.number} loss {loss.item():.4f}")  # of its last micro-batch
    if args.out and run.is_leader:
        torch.save(model.module.state_dict(), args.out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

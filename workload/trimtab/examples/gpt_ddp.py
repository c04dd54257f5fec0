"""Train a small byte-level GPT with DistributedDataParallel.

This is an ordinary PyTorch script that knows nothing of Trimtab. torchrun can start it too:

    torchrun --nproc-per-node 2 gpt_ddp.py --out runs/gpt

It resumes exactly, because its checkpoints are atomic and each batch is a function of the step.
"""

import argparse
import os
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self, context: int, width: int, layers: int, heads: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `text` from those before it."""
        x = self.tokens(text[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def load_text(path: Path | None) -> Tensor:
    if path:
        text = path.read_bytes()
    else:  # the language reference, which ships with Python
        from pydoc_data.topics import topics

        text = "\n".join(topics.values()).encode()
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def batch_at(step: int, text: Tensor, size: int, context: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - context, (size, 1), generator=generator)
    return text[starts + torch.arange(context + 1)].long()


def save(state: dict[str, object], path: Path) -> None:
    draft = path.with_suffix(".tmp")
    torch.save(state, draft)
    draft.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, help="a folder that all ranks share")
    parser.add_argument("--data", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8, help="samples a step, on each rank")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep after each step")
    return parser.parse_args()


def pick_device(share: bool = False) -> torch.device:
    """Return this worker's GPU, made current, or the CPU if the node's workers lack one each.

    With `share` they take turns on the GPUs that there are.
    """
    found = hasattr(torch, "accelerator") and torch.accelerator.is_available()  # from torch 2.6
    kind = getattr(found and torch.accelerator.current_accelerator(), "type", "cuda")
    gpu = torch.get_device_module(kind)
    count = gpu.device_count() if dist.Backend.default_device_backend_map.get(kind) == "nccl" else 0
    if count < int(os.getenv("LOCAL_WORLD_SIZE", 1)):
        if not (share and count):
            return torch.device("cpu")
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = uuid.uuid4().hex
    device = torch.device(kind, int(os.getenv("LOCAL_RANK", 0)) % count)
    gpu.set_device(device)
    return device


def main() -> None:
    args = parse_arguments()
    device = pick_device()
    dist.init_process_group("gloo" if device.type == "cpu" else f"{device.type}:nccl")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    text, model = load_text(args.data), GPT(args.context, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    args.out.mkdir(parents=True, exist_ok=True)
    checkpoint, done = args.out / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    print(f"pid {os.getpid()} starts after step {done}")
    # By default DDP reorders its buckets after a process's first step, and with them the order of
    # additions. This flag keeps one order, so that a resumed run matches bit for bit.
    parallel = DistributedDataParallel(model, find_unused_parameters=True)

    for step in range(done + 1, args.steps + 1):
        batch = batch_at(step, text, args.batch * world, args.context)[rank::world]
        optimizer.zero_grad()
        loss = parallel(batch.to(device))
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step} loss {loss.item():.4f}")
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(state, checkpoint)
        time.sleep(args.pause)
    del parallel  # first: if DDP is the last to hold a gloo group, freeing it can deadlock
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

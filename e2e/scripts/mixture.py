"""A mixture of experts with dropout, a router loss and two optimizers, trained on text in float64.

Its loss couples the samples of a micro-batch, and its dropout needs the same seeds. It pauses after
each step until a file named `go` exists.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import trimtab

STEPS, CONTEXT, WIDTH, EXPERTS, CHOSEN = 150, 32, 16, 4, 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 2 * WIDTH, bias=False),
                nn.GELU(),
                nn.Dropout(0.1),
                nn.Linear(2 * WIDTH, WIDTH, bias=False),
            )
            for _ in range(EXPERTS)
        )

    def forward(self, tokens):
        """Also returns the Switch Transformer's balance loss, a product of two means."""
        chances = self.router(tokens).softmax(-1)
        gates, choices = chances.topk(CHOSEN)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(choices == number)
            mixed = mixed.index_add(0, rows, gates[rows, places, None] * expert(tokens[rows]))
        load = F.one_hot(choices, EXPERTS).double().mean((0, 1))
        return mixed, EXPERTS * (load * chances.mean(0)).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.qkv, self.experts = nn.Linear(WIDTH, 3 * WIDTH, bias=False), Experts()
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, text):
        x = F.dropout(self.tokens(text[:, :-1]) + self.positions.weight, 0.1)
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        mixed, imbalance = self.experts(self.norm(x).flatten(0, 1))
        logits = self.head(x.flatten(0, 1) + mixed)
        return F.cross_entropy(logits, text[:, 1:].flatten()) + 0.1 * imbalance


torch.manual_seed(0)
model = Model().double()
hidden = [model.qkv.weight, *model.experts.experts.parameters()]
muon = torch.optim.Muon(hidden, lr=0.02)
adamw = torch.optim.AdamW([each for each in model.parameters() if each not in set(hidden)], lr=0.01)
text = torch.tensor(list(Path("text").read_bytes()))

run = trimtab.join(model, [muon, adamw], text.unfold(0, CONTEXT + 1, 1), global_batch_size=12)
print(f"pid {os.getpid()} starts", flush=True)
for step in run.steps(STEPS):
    with step:
        passes = 0
        for batch in step.micro_batches():
            step.backward(model(batch))
            passes += 1
        step.commit(max_grad_norm=1.0)
        print(f"step {step.number} loss {step.loss:.4f} passes {passes}", flush=True)
    if not Path("go").exists():
        time.sleep(1.5)
weights = run.state_dict()
if run.is_leader:
    torch.save(weights, sys.argv[1])

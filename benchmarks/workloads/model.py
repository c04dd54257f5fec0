"""The one model and data set of every benchmark: a GPT of 3.3 million parameters."""

import torch
from torch import Tensor

from trimtab.examples.gpt_ddp import GPT, VOCABULARY

CONTEXT, GLOBAL_BATCH = 16, 12


def model_and_optimizer(width: int = 256) -> tuple[GPT, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = GPT(CONTEXT, width, layers=4, heads=8)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)


def dataset(context: int = CONTEXT) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (1000 * GLOBAL_BATCH, context + 1), generator=generator)


def batch(data: Tensor, step: int, rank: int, world: int) -> Tensor:
    start = step * GLOBAL_BATCH % len(data)
    return data[start : start + GLOBAL_BATCH].tensor_split(world)[rank]

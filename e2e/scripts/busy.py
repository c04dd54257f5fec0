"""An Elastic job that really computes and really talks, and leaves the cores half idle.

Each of its three workers has one sample, so that no work can be shifted off a slow one.
"""

import time

import torch

import trimtab

SAMPLE_SECONDS = 0.05

torch.manual_seed(0)
model = torch.nn.Linear(768, 768)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
run = trimtab.join(model, optimizer, torch.randn(120, 768), global_batch_size=3)
for step in run.steps(10**6):
    with step:
        for batch in step.micro_batches():
            done = time.thread_time() + len(batch) * SAMPLE_SECONDS
            while time.thread_time() < done:
                pass
            step.backward(model(batch).square().mean())
        step.commit()
    time.sleep(0.15)

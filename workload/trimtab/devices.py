"""What Trimtab asks of a GPU. All code that treats one differently from a CPU goes through here.

A GPU is any device on which torch runs collectives with NCCL: CUDA and ROCm. Streams, events and
memory figures come from torch's module for the device, as in FSDP2, and never from `torch.cuda` by
name. So the tests can run the same code on a simulated device. `torch.accelerator` would serve for
less: it is not in torch 2.5, and has no generators, graph capture or host registration.
"""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

CPU = torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return dist.Backend.default_device_backend_map.get(device.type) == dist.Backend.NCCL


def module(device: torch.device) -> Any:
    """Return `torch.cuda`, or its like for that device."""
    return torch.get_device_module(device)


def gpus() -> list[torch.device]:
    """Return the GPUs that this process can use. It opens none of them."""
    found = torch.device(torch._C._get_accelerator())
    count = module(found).device_count() if is_gpu(found) else 0
    return [torch.device(found.type, index) for index in range(count)]


def local_device() -> torch.device:
    """Return the GPU of this worker's local rank, or the CPU if there is none."""
    available = gpus() or [CPU]
    return available[int(os.environ.get("LOCAL_RANK", 0)) % len(available)]


def generator(device: torch.device) -> torch.Generator:
    """Return the default random number generator of a GPU that is in use."""
    found: torch.Generator = module(device).default_generators[device.index]
    return found

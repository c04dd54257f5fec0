"""Moves a collated batch to the device that trains on it."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch


def to_device(data: Any, device: torch.device) -> Any:
    """`data` in the same containers, with its tensors on `device`. A copy to a GPU never blocks."""
    if isinstance(data, torch.Tensor):
        if device.type == "cuda" and data.is_cpu and data.layout == torch.strided:
            # Pinning keeps strides, and cannot write to an expanded tensor's shared elements.
            pinnable = data.contiguous() if 0 in data.stride() else data
            return pinnable.pin_memory().to(device, non_blocking=True)
        return data.to(device)
    if isinstance(data, Mapping):
        # A copy keeps the type, and what it holds beside its items, as BatchEncoding does.
        moved = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            moved[key] = to_device(value, device)
        return moved
    if callable(getattr(data, "to", None)):  # PackedSequence, for one, keeps a part on the CPU.
        return data.to(device)
    if isinstance(data, list | tuple):
        rebuild = getattr(data, "_make", type(data))  # A namedtuple has `_make`.
        return rebuild([to_device(item, device) for item in data])
    return data

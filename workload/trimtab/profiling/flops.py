"""What can be told of a model from outside: its FLOPs, its precision and its batch norms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_PRODUCTS = "MmBackward", "AddmmBackward", "BmmBackward", "ConvolutionBackward", "LinearBackward"


class FlopCounter:
    """The usual estimate for a transformer: 6 FLOPs for each weight and token, plus attention."""

    def __init__(self, model: nn.Module, weights: int | None = None) -> None:
        """`weights` counts the whole model's, if this worker holds a shard of it."""
        self._weights = weights or sum(each.numel() for each in model.parameters())
        sizes = (_attention(getattr(module, "config", None)) for module in model.modules())
        self._attention = next(filter(None, sizes), 0)

    def flops(self, tokens: float, length: float) -> float:
        """Return the FLOPs of a forward and a backward pass, over sequences of that length."""
        return tokens * (6 * self._weights + 12 * self._attention * length)


def multiplied_weights(model: nn.Module) -> int:
    """Return how many weights a pass multiplies by, as a measure of a pipeline stage's work."""
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    return sum(weight.numel() for each in layers for weight in each.parameters(recurse=False))


def _attention(config: Any) -> int:
    """Layers times the width of their heads, from a Hugging Face config."""
    layers, heads, hidden, head = (
        value if isinstance(value := getattr(config, name, None), int) else 0
        for name in ("num_hidden_layers", "num_attention_heads", "hidden_size", "head_dim")
    )
    return layers * (heads * head or hidden) if heads else 0


def in_full_precision(loss: Tensor) -> bool:
    """Whether the graph behind `loss` shows matrix products, and none in under 32 bits.

    Unlike the weights' type, this sees autocast and FSDP2's mixed precision. It cannot see into
    compiled code, so a compiled model never counts.
    """
    dtypes: set[torch.dtype] = set()
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if node.name().startswith(_PRODUCTS):
            dtypes.update(each.dtype for each in getattr(node, "_input_metadata", ()))
        nodes += (earlier for earlier, _ in node.next_functions)
    return bool(dtypes) and dtypes <= {torch.float32, torch.float64}


def batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the layers that, in training mode, make the result depend on how a batch is cut."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
        or getattr(module, "track_running_stats", False)
    ]

"""What tests need from a later torch than the oldest, on which `make test-oldest` runs some."""

import pytest
import torch

try:
    from torch.distributed.fsdp import fully_shard
except ImportError:  # the name is public from torch 2.6
    from torch.distributed._composable.fsdp import fully_shard

__all__ = ["fully_shard", "needs_muon"]

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon needs torch 2.9")

"""What tests need from a later torch than the oldest, on which `make test-oldest` runs some."""

import pytest
import torch
from torch.distributed import fsdp

fully_shard = getattr(fsdp, "fully_shard", None)

needs_fsdp2 = pytest.mark.skipif(not fully_shard, reason="FSDP2 needs torch 2.6")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon needs torch 2.9")

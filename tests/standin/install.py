"""Make the stand-in torch's accelerator. `import torch` calls this, through an entry point."""

import torch
import torch.distributed as dist

_aten = torch.library.Library("aten", "IMPL")


def install():
    torch.utils.rename_privateuse1_backend("standin")
    from tests.standin import device, process_group  # they need the name

    torch._register_device_module("standin", device)
    torch.utils.generate_methods_for_privateuse1_backend()
    # `TensorImpl.h` allows this between the CPU and CUDA. Without it, `Module.to` unties weights.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _aten.impl("_has_compatible_shallow_copy_type", _are_dense, key)

    c10d = dist.distributed_c10d
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = process_group.ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = process_group.DEFAULT_TIMEOUT
    dist.Backend.default_device_backend_map["standin"] = dist.Backend.NCCL
    dist.Backend.backend_capability[dist.Backend.NCCL] = ["standin"]


def _are_dense(*tensors):
    return all(each.layout == torch.strided and not each.is_meta for each in tensors)

"""What Trimtab asks of a GPU. All code that treats one differently from a CPU goes through here.

A GPU is any device on which torch runs collectives with NCCL: CUDA and ROCm. Streams, events and
memory figures come from torch's module for the device, as in FSDP2, and never from `torch.cuda` by
name. So the tests can run the same code on a simulated device. `torch.accelerator` would serve for
less: it is not in torch 2.5, and has no generators, graph capture or host registration.
"""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)

CPU = torch.device("cpu")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for all of the process's GPUs
_MADV_WIPEONFORK = 18  # Linux 4.14; `mmap` has no name for it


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
    """Return a GPU's default random number generator."""
    current = module(device).current_device()  # there are no generators before this first call
    index = current if device.index is None else device.index
    found: torch.Generator = module(device).default_generators[index]
    return found


def is_capturing(device: torch.device) -> bool:
    """Return whether that GPU's current stream is being captured in a graph."""
    with module(device).device(device):  # it need not be the current one
        return bool(module(device).is_current_stream_capturing())


def copy_to_host(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Start to copy from a GPU. Return the copy, and the event after which it may be read."""
    gpu = module(tensor.device)
    with gpu.device(tensor.device):
        return tensor.to(CPU, non_blocking=True), gpu.current_stream().record_event()


def pinned_bytes(size: int, device: torch.device) -> torch.Tensor:
    """Return new host memory that is pinned as by `pin`. A forked child sees zeros there.

    torch's own pinned memory is rounded up to a power of two, and is never given back.
    """
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes: {error.strerror}") from None
    # Or a fork would copy it all, or before Linux 5.9 leave the GPU writing to the child's pages.
    with contextlib.suppress(OSError):
        mapping.madvise(_MADV_WIPEONFORK)
    return pin(mapping, device)


def pin(mapping: mmap.mmap, device: torch.device) -> torch.Tensor:
    """Return a writable mapping's bytes, pinned for as long as the tensor or a view of it lives.

    The mapping cannot be closed until then. If the driver refuses, the bytes stay pageable, which
    makes copies slower but no less right.
    """
    exported = (ctypes.c_ubyte * len(mapping)).from_buffer(mapping)
    address, gpu = ctypes.addressof(exported), module(device)
    with gpu.device(device):  # or the call would open GPU 0
        code = int(gpu.cudart().cudaHostRegister(address, len(mapping), _PORTABLE))
    if code:
        log.warning("cannot pin %d bytes (error %d), so copies are slower", len(mapping), code)
        # The runtime keeps the error for the next kernel's launch, which must not be the script's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
    else:
        weakref.finalize(exported, _unpin, address, device, os.getpid(), mapping).atexit = False
    return torch.frombuffer(exported, dtype=torch.uint8)


def _unpin(address: int, device: torch.device, owner: int, _still_mapped: mmap.mmap) -> None:
    if os.getpid() == owner:  # a forked child must not call the driver
        with module(device).device(device):
            module(device).cudart().cudaHostUnregister(address)

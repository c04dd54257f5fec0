"""Move a collated batch to the device that trains on it. The loader calls this module.

With workers, the next step's first micro-batch starts its copy once this step's last pass is
queued. The order of calls is tested against a fake on the CPU; `make test-gpu` has the real test.
"""

import copy
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from trimtab import devices
from trimtab.data.batches import is_plain, tensors


class _Upload(NamedTuple):
    """A batch whose copy to the GPU has been queued."""

    data: Any
    originals: list[torch.Tensor]  # held, so that nothing else takes their ids
    copies: dict[int, torch.Tensor]  # by the id of the original
    done: Any  # an event


class DeviceMover:
    """Copies to a GPU on a stream of its own, beside the compute that is already queued.

    The host never waits for a copy. Memory is pinned on the training thread, since a CUDA call from
    any other would break a graph that the script is capturing.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.overlaps = devices.is_gpu(device)
        self._stream: Any = None
        self._prefetched: _Upload | None = None

    def prefetch(self, data: Any) -> None:
        """Start to copy a batch that `move` will probably be given next."""
        with suppress(torch.OutOfMemoryError):  # There may be room once it is due.
            self._prefetched = self._upload(data)

    def move(self, data: Any) -> Any:
        """Return `data` in the same containers, with its tensors ready for the current stream."""
        if not self.overlaps:
            return _to_device(data, self.device, {})
        upload, self._prefetched = self._prefetched, None
        if upload is None or upload.data is not data:
            upload = self._upload(data)
        compute = devices.module(self.device).current_stream(self.device)
        compute.wait_event(upload.done)
        for tensor in upload.copies.values():
            # Or the allocator would hand its memory to the next copy while compute still reads it.
            tensor.record_stream(compute)
        return _to_device(data, self.device, upload.copies)

    def _upload(self, data: Any) -> _Upload:
        gpu = devices.module(self.device)
        if self._stream is None:
            self._stream = gpu.Stream(self.device)
        originals, copies = [*filter(is_plain, tensors(data))], {}
        # A script need not make its GPU current, and a stream's context alone would open GPU 0.
        with gpu.device(self.device), gpu.stream(self._stream):
            for tensor in originals:
                # Pinning keeps strides, and cannot write to an expanded tensor's shared elements.
                pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
                # torch keeps pinned memory from reuse until the copy from it has ended.
                copies[id(tensor)] = pinned.to(self.device, non_blocking=True)
        return _Upload(data, originals, copies, self._stream.record_event())


def _to_device(data: Any, device: torch.device, copies: dict[int, torch.Tensor]) -> Any:
    if isinstance(data, torch.Tensor):
        if id(data) in copies:
            return copies[id(data)]
        return data.to(device, non_blocking=devices.is_gpu(device) and data.is_cpu)
    if isinstance(data, Mapping):
        # A copy keeps the type, and what it holds beside its items, as BatchEncoding does.
        moved = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            moved[key] = _to_device(value, device, copies)
        return moved
    if callable(getattr(data, "to", None)):  # PackedSequence, for one, keeps a part on the CPU.
        return data.to(device)
    if isinstance(data, list | tuple):
        rebuild = getattr(data, "_make", type(data))  # A namedtuple has `_make`.
        return rebuild([_to_device(item, device, copies) for item in data])
    return data

"""Over a fake of the CUDA runtime's host registration."""

import contextlib
import ctypes
import mmap
import os

import pytest
import torch

from trimtab import devices
from trimtab.checkpoint.staging import HostBuffer
from trimtab.state.capture import Slice


class Runtime:
    def __init__(self):
        self.pinned, self.most, self.refusal, self.last_error = {}, 0, 0, 0

    def device(self, _):
        return contextlib.nullcontext()

    def cudart(self, *_):
        return self

    current_stream = synchronize = cudart

    def cudaHostRegister(self, address, size, flags):
        self.last_error = self.refusal
        if not self.refusal:
            self.pinned[address] = size
            self.most = max(self.most, sum(self.pinned.values()))
        return self.refusal

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, self.pinned.pop(address))  # it must still be mapped

    def launch(self, *_, **__):
        error, self.last_error = self.last_error, 0
        if error:
            raise RuntimeError("CUDA error: out of memory")


@pytest.fixture
def runtime(monkeypatch):
    """The CPU passes for a GPU."""
    monkeypatch.setattr(devices, "is_gpu", lambda _: True)
    made = Runtime()
    monkeypatch.setattr(devices, "module", lambda _: made)
    return made


def stage(buffer, size):
    source = torch.arange(size // 4, dtype=torch.int32)
    [(_, staged)] = buffer.stage([("x", Slice(source, source.shape, (0,)))])
    assert torch.equal(staged.tensor, source)
    return staged.tensor


def test_staging_pins_its_own_size_and_only_while_it_is_in_use(runtime):
    buffer, size = HostBuffer(), 2**20 + 64
    stage(buffer, size - 64)
    staged = stage(buffer, size)
    del buffer
    assert (runtime.pinned, runtime.most) == ({staged.data_ptr(): size}, size)
    del staged
    assert not runtime.pinned


def test_a_refusal_spoils_neither_the_copy_nor_the_scripts_next_kernel(runtime, monkeypatch):
    runtime.refusal = 2
    monkeypatch.setattr(torch, "ones", runtime.launch)
    stage(HostBuffer(), 4096)
    runtime.launch()


def test_a_shared_mapping_stays_open_while_it_is_pinned(runtime):
    mapping = mmap.mmap(-1, 4096)
    view = devices.pin(mapping, devices.CPU)[:2].fill_(7)
    assert mapping[:3] == b"\7\7\0"
    with pytest.raises(BufferError):
        mapping.close()
    del view
    mapping.close()
    assert not runtime.pinned


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_neither_shares_the_pages_nor_calls_the_driver(runtime):
    memory = devices.pinned_bytes(4096, devices.CPU).fill_(7)
    if not (child := os.fork()):
        seen = ctypes.string_at(memory.data_ptr(), 1)
        del memory
        os._exit(seen != b"\0" or not runtime.pinned)
    assert os.waitpid(child, 0)[1] == 0
    assert memory[0] == 7


def test_a_lack_of_memory_is_an_error_that_a_save_survives(runtime):
    with pytest.raises(MemoryError):
        devices.pinned_bytes(2**60, devices.CPU)

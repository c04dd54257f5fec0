"""`torch.standin`: the likes of `torch.cuda`'s functions, and at the end some for tests alone."""

import contextlib
import threading
import time
import types
import uuid

import standin_native as native
import torch

Stream, Event, OutOfMemoryError = torch.Stream, torch.Event, torch.OutOfMemoryError
device_count, current_device = native.device_count, native.current_device
get_sync_debug_mode, _is_in_bad_fork = native.sync_debug_mode, native.in_bad_fork

_CYCLES_PER_SECOND = 1e9


def _index(device=None):
    if not isinstance(device, int | None):
        device = torch.device(device)
        if device.type != "standin":
            raise ValueError(f"Expected a standin device, but got: {device}")
        device = device.index
    return current_device() if device is None else device


def is_available():
    return device_count() > 0


def is_initialized():
    return bool(opened()) and not _is_in_bad_fork()


def init():
    native.open_device(-1)


def set_device(device):
    if (index := _index(device)) >= 0:
        torch.accelerator.set_device_index(index)


@contextlib.contextmanager
def device(device):
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        native.select_device(previous)  # this does not open it


def get_device_properties(device=None):
    if not 0 <= (index := _index(device)) < device_count():
        raise AssertionError("Invalid device id")
    return types.SimpleNamespace(
        name="Stand-in GPU", uuid=uuid.UUID(int=index + 1), total_memory=native.capacity(index)
    )


def get_device_name(device=None):
    return get_device_properties(device).name


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def default_stream(device=None):
    return Stream(
        stream_id=0, device_index=_index(device), device_type=current_stream().device_type
    )


def set_stream(stream):
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    ours, theirs = current_stream(), current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(theirs)
        set_stream(ours)  # this opens its device


def synchronize(device=None):
    native.synchronize(_index(device))


def is_current_stream_capturing():
    return False


def set_sync_debug_mode(mode):
    native.set_sync_debug_mode({"default": 0, "warn": 1, "error": 2}.get(mode, mode))


def _sleep(cycles):
    kernel = native.Kernel(current_stream(), writes=False)

    def run():
        kernel.await_turn()
        time.sleep(cycles / _CYCLES_PER_SECOND)
        kernel.end()

    threading.Thread(target=run, name="standin-sleep", daemon=True).start()


def __getattr__(name):
    if name == "default_generators":  # empty until the first use of a device, as in CUDA
        return tuple(_generators()) if opened() else ()
    raise AttributeError(f"module 'torch.standin' has no attribute {name!r}")


def _generators():
    return [native.default_generator(index) for index in range(device_count())]


def get_rng_state(device=None):
    return _generators()[_index(device)].get_state()


def set_rng_state(new_state, device=None):
    _generators()[_index(device)].set_state(new_state)


def get_rng_state_all():
    return [generator.get_state() for generator in _generators()]


def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed):
    _generators()[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in _generators():
        generator.manual_seed(seed)


def initial_seed():
    return _generators()[current_device()].initial_seed()


def memory_stats(device=None):
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device=None):
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device=None):
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device=None):
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device=None):
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device=None):
    torch.accelerator.reset_peak_memory_stats(_index(device))


def mem_get_info(device=None):
    return torch.accelerator.get_memory_info(_index(device))


def empty_cache():
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction, device=None):
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    native.set_fraction(_index(device), fraction)


def cudart():
    return types.SimpleNamespace(
        cudaHostRegister=native.host_register,
        cudaHostUnregister=native.host_unregister,
        cudaError=types.SimpleNamespace(success=0),
    )


# For tests. `torch.cuda` has none of these.


def opened():
    """Return the indices of the devices on which this process has a context."""
    return [index for index in range(device_count()) if native.is_open(index)]


def pinned_bytes():
    """Return the size of all pinned memory: in use, cached by torch, or registered."""
    return native.pinned_bytes()


def set_total_memory(num_bytes, device=None):
    native.set_capacity(_index(device), num_bytes)


def hang(device=None):
    """Queue a kernel on the current stream, and return the function that ends it."""
    return native.Kernel(current_stream(device), writes=False).end


def tear_collective(after=0):
    """Make a collective of this process stop half-way until it is aborted. `after` pass first."""
    from tests.standin import nccl

    nccl.tear(after)

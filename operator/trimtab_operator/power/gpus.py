"""Read and set the power limits of NVIDIA's and AMD's GPUs, for `limiter` and `ledger`.

NVML counts in milliwatts, as this module does. AMD SMI, of ROCm 6.4 or newer, counts in microwatts.
"""

import contextlib
import functools
import importlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

from trimtab.protocol.metrics import torch_uuid
from trimtab_operator.policy.power.budget import PowerLimits

_MICRO = 1000  # microwatts in a milliwatt
_AMD_SENSOR = 0
# This or more stands for a figure that the driver does not have. So does 0, except as a minimum:
# the call succeeds if it could read any of its figures, and leaves the others at 0.
_AMD_BLANK = 0xFFFFFFFF
_AMD_NOT_SUPPORTED = 2


class GpuError(Exception):
    """The vendor's library refused."""


@dataclass(frozen=True)
class PowerDevice:
    """One GPU's power limit. It is usable only inside the `open_gpus` block that listed it."""

    id: str  # as its device plugin names it to the kubelet
    names: frozenset[str]  # what a worker may call it
    limits: PowerLimits  # when it was listed
    read: Callable[[], int]  # its limit, in milliwatts
    write: Callable[[int], None]


@contextlib.contextmanager
def _as_gpu_error(errors: type[Exception], gpu: str) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise GpuError(f"{gpu}: {' '.join(str(error).split())}") from None


@contextlib.contextmanager
def open_gpus() -> Iterator[list[PowerDevice]]:
    """List the GPUs that answer and are not partitioned, and shut the libraries down afterwards.

    A vendor whose library or driver is missing has none.
    """
    with contextlib.ExitStack() as libraries:
        yield [*_nvidia_gpus(libraries), *_amd_gpus(libraries)]


def _shut_down(shut_down: Callable[[], object], errors: type[Exception]) -> None:
    with contextlib.suppress(errors):
        shut_down()


def _nvidia_gpus(libraries: contextlib.ExitStack) -> Iterator[PowerDevice]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        libraries.callback(_shut_down, pynvml.nvmlShutdown, pynvml.NVMLError)
        # By index, since a look-up by UUID can fail for another GPU that is off the bus.
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                yield _nvidia_gpu(pynvml.nvmlDeviceGetHandleByIndex(index))


def _nvidia_gpu(handle: Any) -> PowerDevice:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    translated = _as_gpu_error(pynvml.NVMLError, uuid)
    read = translated(functools.partial(pynvml.nvmlDeviceGetPowerManagementLimit, handle))
    write = translated(functools.partial(pynvml.nvmlDeviceSetPowerManagementLimit, handle))
    limits = PowerLimits(
        pynvml.nvmlDeviceGetPowerManagementLimit(handle),
        pynvml.nvmlDeviceGetPowerManagementDefaultLimit(handle),
        *pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle),
    )
    return PowerDevice(uuid, frozenset({uuid}), limits, read, write)


def _amd_gpus(libraries: contextlib.ExitStack) -> Iterator[PowerDevice]:
    if not (smi := _amd_library()):
        return
    with contextlib.suppress(smi.AmdSmiException):
        smi.amdsmi_init()
        libraries.callback(_shut_down, smi.amdsmi_shut_down, smi.AmdSmiException)
        for handle in smi.amdsmi_get_processor_handles():
            with contextlib.suppress(smi.AmdSmiException, GpuError):
                yield _amd_gpu(smi, handle)


@functools.cache
def _amd_library() -> Any:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return importlib.import_module("amdsmi")
    except Exception:  # without its shared library, it prints and raises KeyError
        return None


def _amd_gpu(smi: Any, handle: Any) -> PowerDevice:
    address = smi.amdsmi_get_gpu_device_bdf(handle)

    @_as_gpu_error(smi.AmdSmiException, address)
    def read() -> int:
        return _amd_limits(smi.amdsmi_get_power_cap_info(handle), address).current

    @_as_gpu_error(smi.AmdSmiException, address)
    def write(milliwatts: int) -> None:
        smi.amdsmi_set_power_cap(handle, _AMD_SENSOR, milliwatts * _MICRO)

    limits = _amd_limits(smi.amdsmi_get_power_cap_info(handle), address)
    if _is_partitioned(smi, handle):
        raise GpuError(f"{address} shares its limit with partitions that others may hold")
    # Its UUID as AMD SMI, HIP and torch each give it.
    hips = smi.amdsmi_get_gpu_enumeration_info(handle)["hip_uuid"]
    names = frozenset({smi.amdsmi_get_gpu_device_uuid(handle), hips, torch_uuid(hips)})
    return PowerDevice(address, names, limits, read, write)


def _amd_limits(info: dict[str, Any], address: str) -> PowerLimits:
    caps = [info[f"{kind}power_cap"] for kind in ("", "default_", "min_", "max_")]
    if all(isinstance(cap, int) and cap < _AMD_BLANK for cap in caps):
        limits = PowerLimits(*(cap // _MICRO for cap in caps))
        if limits.current and limits.default and limits.maximum:
            return limits
    raise GpuError(f"{address} does not know its limits")


def _is_partitioned(smi: Any, handle: Any) -> bool:
    try:
        return bool(smi.amdsmi_get_gpu_compute_partition(handle) != "SPX")
    except smi.AmdSmiLibraryException as error:
        return bool(error.get_error_code() != _AMD_NOT_SUPPORTED)

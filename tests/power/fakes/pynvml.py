"""What the daemon uses of nvidia-ml-py 13.620.70, with its names, units and errors."""

from ctypes import c_uint

from tests.power.fakes import board

NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_LIBRARY_NOT_FOUND = 12
NVML_ERROR_GPU_IS_LOST = 15

sessions = 0


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value

    def __str__(self):
        return {4: "Insufficient Permissions", 15: "GPU is lost"}.get(self.value, "Unknown Error")


def _gpu(index):
    if not sessions:
        raise NVMLError(NVML_ERROR_UNINITIALIZED)
    if (gpu := board.gpu(index)).get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return gpu


def nvmlInit():
    global sessions
    if board.load()["driver"] != "nvidia":
        raise NVMLError(NVML_ERROR_LIBRARY_NOT_FOUND)
    sessions += 1


def nvmlShutdown():
    global sessions
    sessions -= 1


def nvmlDeviceGetCount():
    return len(board.load()["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    _gpu(index)
    return index


def nvmlDeviceGetUUID(handle):
    return _gpu(handle)["id"]


def nvmlDeviceGetPowerManagementLimit(handle):
    return _gpu(handle)["limit"]


def nvmlDeviceGetPowerManagementDefaultLimit(handle):
    return _gpu(handle)["default"]


def nvmlDeviceGetPowerManagementLimitConstraints(handle):
    return [_gpu(handle)["minimum"], _gpu(handle)["maximum"]]


def nvmlDeviceSetPowerManagementLimit(handle, limit):
    gpu, limit = _gpu(handle), c_uint(limit).value
    if gpu.get("refuses"):
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    if not gpu["minimum"] <= limit <= gpu["maximum"]:
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    board.set_limit(handle, limit)

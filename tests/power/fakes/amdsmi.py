"""What the daemon uses of amdsmi 7.0.2, with its names, units and errors."""

from tests.power.fakes import board

_INVAL, _NOT_SUPPORTED, _NO_PERM, _IO, _NOT_INIT, _DRIVER_NOT_LOADED = 1, 2, 10, 12, 32, 34

sessions = 0


class AmdSmiException(Exception):
    pass


class AmdSmiParameterException(AmdSmiException):
    pass


class AmdSmiLibraryException(AmdSmiException):
    def __init__(self, err_code):
        self.err_code = err_code

    def __str__(self):
        info = "AMDSMI_STATUS_NO_PERM - Permission Denied" if self.err_code == _NO_PERM else "?"
        return f"Error code:\n\t{self.err_code} | {info}"

    def get_error_code(self):
        return self.err_code


def _gpu(index):
    if not sessions:
        raise AmdSmiLibraryException(_NOT_INIT)
    if (gpu := board.gpu(index)).get("lost"):
        raise AmdSmiLibraryException(_IO)
    return gpu


def amdsmi_init():
    global sessions
    if board.load()["driver"] != "amd":
        raise AmdSmiLibraryException(_DRIVER_NOT_LOADED)
    sessions += 1


def amdsmi_shut_down():
    global sessions
    sessions -= 1


def amdsmi_get_processor_handles():
    return list(range(len(board.load()["gpus"])))


def amdsmi_get_gpu_device_bdf(processor_handle):
    return _gpu(processor_handle)["id"]


def amdsmi_get_gpu_device_uuid(processor_handle):
    return _gpu(processor_handle)["uuid"]


def amdsmi_get_gpu_enumeration_info(processor_handle):
    return {"hip_id": processor_handle, "hip_uuid": f"GPU-{0xABC0 + processor_handle:016x}"}


def amdsmi_get_gpu_compute_partition(processor_handle):
    if not (partition := _gpu(processor_handle).get("partition")):
        raise AmdSmiLibraryException(_NOT_SUPPORTED)
    return partition


def amdsmi_get_power_cap_info(processor_handle):
    gpu = _gpu(processor_handle)
    caps = {
        "power_cap": gpu["limit"] * 1000,
        "default_power_cap": gpu["default"] * 1000,
        "dpm_cap": 0,
        "min_power_cap": gpu["minimum"] * 1000,
        "max_power_cap": 2**64 - 1 if gpu.get("blank") else gpu["maximum"] * 1000,
    }
    return caps | dict.fromkeys(gpu.get("unread", ()), 0)


def amdsmi_set_power_cap(processor_handle, sensor_ind, cap):
    gpu = _gpu(processor_handle)
    if not isinstance(sensor_ind, int) or not isinstance(cap, int):
        raise AmdSmiParameterException(cap, int)
    if gpu.get("refuses"):
        raise AmdSmiLibraryException(_NO_PERM)
    if sensor_ind or not gpu["minimum"] * 1000 <= cap <= gpu["maximum"] * 1000:
        raise AmdSmiLibraryException(_INVAL)
    board.set_limit(processor_handle, cap // 1_000_000 * 1000)

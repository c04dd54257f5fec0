"""The messages are put together as torch and NCCL do it."""

import signal

import pytest

from trimtab.agent.outcome import failures
from trimtab.protocol import Cause


def cuda(text, runtime="CUDA"):
    return f"torch.AcceleratorError: {runtime} error: {text}\nFor debugging consider passing more"


def nccl(text, code, detail):
    return (
        "torch.distributed.DistBackendError: NCCL error in: "
        f"/pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, {text} (run with NCCL_DEBUG=INFO "
        f"for details), NCCL version 2.28.9\n{code}\nLast error:\n{detail}"
    )


CUDA = "unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed."
USAGE = "invalid usage", "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
SYSTEM = (
    "unhandled system error",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device "
    "error. ",
)
DUPLICATE = "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"
CAUSES = {
    cuda("uncorrectable ECC error encountered"): Cause.DEVICE,
    cuda("uncorrectable ECC error encountered", "HIP"): Cause.DEVICE,
    cuda("uncorrectable NVLink error detected during the execution"): Cause.DEVICE,
    cuda("unspecified launch failure"): Cause.DEVICE,
    cuda("CUDA-capable device(s) is/are busy or unavailable"): Cause.DEVICE,
    "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet "
    "initialized": Cause.DEVICE,
    nccl(*CUDA, "Cuda failure 'uncorrectable ECC error encountered'"): Cause.DEVICE,
    nccl(*CUDA, "Cuda failure 999 'unknown error'"): Cause.DEVICE,
    nccl(*SYSTEM, "NET/IB : mlx5_0:1 async fatal event: local catastrophic error"): Cause.DEVICE,
    nccl(*SYSTEM, "socketPollConnect: connect returned Connection refused"): Cause.PEER,
    nccl(*SYSTEM, "socketStartConnect: Connect failed : No route to host"): Cause.PEER,
    cuda("out of memory"): Cause.ERROR,
    cuda("device-side assert triggered"): Cause.ERROR,
    cuda("an illegal memory access was encountered"): Cause.ERROR,
    cuda("invalid device ordinal"): Cause.ERROR,
    cuda("no kernel image is available for execution on the device"): Cause.ERROR,
    cuda("invalid device function", "HIP"): Cause.ERROR,
    cuda("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"): Cause.ERROR,
    cuda("CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"): Cause.ERROR,
    "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED": Cause.ERROR,
    nccl(*CUDA, "Cuda failure 2 'out of memory'"): Cause.ERROR,
    nccl(*USAGE, DUPLICATE): Cause.ERROR,
    nccl(*SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-a"): Cause.ERROR,
}


def endings(message):
    """As an exception, as the end of a traceback, and from torch's watchdog thread."""
    printed = "".join(f"[rank0]: {line}\n" for line in message.splitlines())
    what = f"Process group watchdog thread terminated with exception: {message.partition(': ')[2]}"
    return [
        failures.from_exception(0, message, ""),
        failures.from_exit(0, 1, printed),
        failures.from_exit(0, -signal.SIGABRT, f"terminate called\n  what():  {what}\n"),
    ]


@pytest.mark.parametrize("message", CAUSES, ids=range(len(CAUSES)))
def test_only_a_fault_of_the_device_or_its_node_counts_against_it(message):
    assert [each.cause for each in endings(message)] == [CAUSES[message]] * 3


def test_the_summary_has_the_cause_that_nccl_gives_last():
    assert all(each.summary.endswith(DUPLICATE) for each in endings(nccl(*USAGE, DUPLICATE)))


def test_like_words_from_elsewhere_are_not_the_gpus():
    assert failures.from_exception(0, "OSError: HTTP Error 520: unknown error", "").cause is (
        Cause.ERROR
    )
    assert failures.from_exit(0, -signal.SIGABRT, "  what():  bad_alloc").cause is Cause.SIGNAL

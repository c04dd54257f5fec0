"""Read the errors of CUDA, HIP and NCCL, for `failures`.

Most of them are the script's, or its image's, and would follow it to any node: a lack of memory, a
bad index, a missing kernel, two ranks on one GPU. A message shows its error's code by the text that
`cudaGetErrorString` or `hipGetErrorString` has for it. No status of cuBLAS or cuDNN tells a broken
GPU from an earlier kernel's bad access, so none of those counts against the GPU.
"""

from __future__ import annotations

import re

_FAULTS = (
    "uncorrectable ECC error",  # cudaErrorECCUncorrectable
    "uncorrectable NVLink error",  # cudaErrorNvlinkUncorrectable
    "Invalid access of peer GPU memory over nvlink or a hardware error",  # cudaErrorContained
    "unspecified launch failure",  # cudaErrorLaunchFailure, as when a GPU falls off the bus
    "the launch timed out",  # cudaErrorLaunchTimeout
    r"(CUDA-capable device\(s\) is/are|all CUDA-capable devices are) busy or unavailable",
    "no (CUDA|ROCm)-capable device is detected",  # cudaErrorNoDevice
    "system not yet initialized",  # cudaErrorSystemNotReady: the node's fabric manager is down
    "unknown error",  # cudaErrorUnknown
)
# How torch, Triton, NCCL and RCCL introduce that text.
_RUNTIME = r"(CUDA|HIP)( driver)? error: |\[(CUDA|HIP)\]: |(Cuda|HIP) failure (\d+ )?'"
_FAULT = re.compile(
    rf"({_RUNTIME})({'|'.join(_FAULTS)})"
    r"|CUDA unknown error|cudaGetDeviceCount.*Error 802: "  # torch's words at start-up
    r"|NET/IB : \S+ async fatal event: "  # of the network card itself, not of one connection
)
_ANY = re.compile(r"(CUDA|HIP)( driver)? error|NCCL error|(CU|HIP)(BLAS|DNN)_STATUS")
_NCCL = re.compile(r"NCCL [Ee]rror|\bnccl\w+Error")
_NCCL_DETAIL = re.compile(r"Last error:\n(?:\[rank\d+\]: )?(.+)")
_NCCL_FILLER = re.compile(r"(?<=NCCL error) in: \S+| \(run with NCCL_DEBUG=\w+ for details\)")


def is_fault(message: str) -> bool:
    """Return whether an error speaks against the device or its node."""
    return bool(_FAULT.search(message))


def is_gpu_error(message: str) -> bool:
    return bool(_ANY.search(message))


def with_detail(line: str, text: str) -> str:
    """Complete an error's line, if it is NCCL's, with the cause that follows it in `text`."""
    detail = _NCCL.search(line) and _NCCL_DETAIL.search(text.rpartition(line)[2])
    return f"{_NCCL_FILLER.sub('', line).rstrip('. ')}: {detail[1]}" if detail else line

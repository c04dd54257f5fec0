"""Make a file in memory, also in a Python that lacks `os.memfd_create`.

One that was built against an old glibc does, as many of conda's and uv's were. The launcher keeps
its records of imports in such files.
"""

import ctypes
import os

_SYSCALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}
_MFD_CLOEXEC = 1


def create(name: str) -> int:
    """Return the descriptor of a new, empty file, which an `exec` closes."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    number = ctypes.c_long(_SYSCALLS[os.uname().machine])
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor

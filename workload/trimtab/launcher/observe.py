"""Look at the state of this process, to see what an import or a script has done to it.

`trial` judges imports by it, and `replay` the script that runs between them.
"""

from __future__ import annotations

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

from trimtab.launcher.imports import is_installed


class Bindings:
    """Notices when one of a module's functions, classes or constants is replaced.

    With `thorough`, which is too slow for a worker, also private ones and the methods of classes.
    """

    def __init__(self, thorough: bool = False) -> None:
        self._thorough = thorough
        self._watched: dict[int, tuple[str, Mapping[str, Any], Callable[..., Any], Any]] = {}
        self.watch(list(sys.modules))

    def watch(self, modules: Iterable[str]) -> None:
        for name in modules:
            private = name.startswith("_") or "._" in name
            if name == "__main__" or (private and not self._thorough):
                continue
            self._add(name, scope := namespace(sys.modules.get(name)))
            if self._thorough:
                for key, value in list(scope.items()):
                    if issubclass(type(value), type) and id(value) not in self._watched:
                        self._add(f"{name}.{key}", vars(value), value)

    def _add(self, name: str, scope: Mapping[str, Any], owner: object = None) -> None:
        keys = [key for key, value in list(scope.items()) if self._matters(str(key), value)]
        if keys:
            read = operator.itemgetter(*keys, keys[0])  # a tuple, even for one key
            self._watched[id(scope if owner is None else owner)] = name, scope, read, read(scope)

    def _matters(self, key: str, value: object) -> bool:
        if key.startswith("_"):
            return self._thorough and callable(value)
        return callable(value) or key.isupper() or key in ("stdout", "stderr")

    def patched(self) -> str | None:
        """Return the name of a module or class in which something was replaced, if any."""
        for name, scope, read, values in self._watched.values():
            try:
                if read(scope) != values:
                    return name
            except Exception:  # it was deleted, or the new value cannot be compared
                return name
        return None


def namespace(module: object) -> dict[str, Any]:
    """Return a module's globals, without waking one that is lazy."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def tensor_defaults() -> str:
    """Describe the tensors that a module would get if it made some."""
    torch = sys.modules["torch"]
    device = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    return f"{torch.get_default_dtype()} {getattr(device, 'device', None)}"


def descriptors() -> dict[str, str]:
    """Return what each of this process's open descriptors refers to."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[number] = os.readlink(f"/proc/self/fd/{number}")
    return found


def accelerators() -> list[Any]:
    """Return `torch.cuda` and its likes."""
    torch = sys.modules["torch"]
    names = "cuda", "xpu", torch._C._get_privateuse1_backend_name()
    return [vars(torch)[name] for name in names if name in vars(torch)]


def open_gpu() -> str | None:
    """Return the name of a GPU or a GPU driver that this process has opened, if any."""
    files = (
        each for each in descriptors().values() if each.startswith(("/dev/nvidia", "/dev/kfd"))
    )
    in_use = ("a GPU" for each in accelerators() if getattr(each, "is_initialized", bool)())
    return next(files, None) or next(in_use, None)


def is_alone() -> bool:
    """Whether this process has no child, no GPU and no network socket: nothing depends on it."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return False
    for number, target in descriptors().items():
        if target.startswith("socket:") and int(number) > 2:
            try:
                protocol = os.getxattr(f"/proc/self/fd/{number}", "system.sockprotoname")
            except FileNotFoundError:  # another thread has closed it
                continue
            except OSError:
                return False
            if not protocol.startswith(b"UNIX"):  # as the one to the agent is
                return False
    return not open_gpu()


def stamp(path: str) -> str:
    """Return a text that changes when a file does, or when a folder gains or loses an entry."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def local_matches(names: Collection[str]) -> list[str]:
    """Return the user's own files and folders on `sys.path` that have one of these module names."""
    found = []
    for folder in sys.path if names else ():
        if not is_installed(str(folder)):
            with contextlib.suppress(OSError):
                entries = os.listdir(folder or ".")
                found += [f"{folder}/{each}" for each in entries if each.split(".")[0] in names]
    return sorted(found)

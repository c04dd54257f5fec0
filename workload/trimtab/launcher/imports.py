"""The record of a worker's imports from installed packages.

`replay` writes one in each worker. `preloader` reads them, and a `template` repeats the imports.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.pod import memfd

BEGUN, ENDED = "begun", "ended"  # in a record, around each import


@dataclass(frozen=True)
class Context:
    """What a script may change before an import, and a module may look at."""

    variables: dict[str, str]  # all but those that Trimtab gives to each worker
    argv: list[str]
    path: list[str]
    cwd: str

    @classmethod
    def current(cls, per_worker: Collection[str]) -> Context:
        variables = {name: value for name, value in os.environ.items() if name not in per_worker}
        return cls(variables, list(map(str, sys.argv)), list(map(str, sys.path)), os.getcwd())

    def enter(self, per_worker: Mapping[str, str]) -> None:
        """Give this process the context."""
        os.environ.clear()
        os.environ.update({**self.variables, **per_worker})
        sys.argv[:], sys.path[:] = self.argv, self.path
        os.chdir(self.cwd)


@dataclass(frozen=True)
class Import:
    """One import that is not part of another installed module's."""

    name: str
    modules: list[str]  # all that it added to `sys.modules`, sorted
    context: Context
    late: bool  # by then the worker could no longer start over

    def run(self) -> None:
        with contextlib.suppress(ImportError):  # as it may have in the worker, after some modules
            importlib.import_module(self.name)


class SharedFile:
    """Lines of JSON in memory, which the process that made the file and its forks can append to.

    Forks open it anew each time, since a script may close or reuse any descriptor.
    """

    def __init__(self) -> None:
        self._descriptor = memfd.create("trimtab-imports")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def append(self, value: Any) -> None:
        append(self.path, value)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def ends_with(self, value: str) -> bool:
        line = f"{json.dumps(value)}\n".encode()
        return os.pread(self._descriptor, len(line), max(self.size() - len(line), 0)) == line

    def read(self) -> list[Any]:
        lines = os.pread(self._descriptor, self.size(), 0).split(b"\n")
        values = []
        with contextlib.suppress(ValueError):  # at a line that is cut short
            for line in lines:
                values.append(json.loads(line))
        return values

    def close(self) -> None:
        os.close(self._descriptor)


def append(path: str, value: Any) -> None:
    """Add a line to the `SharedFile` that has this path."""
    with contextlib.suppress(OSError), open(path, "a") as file:
        file.write(json.dumps(value, default=vars) + "\n")


def shared_by(records: Iterable[SharedFile]) -> list[Import]:
    """Return the imports with which all of these records begin."""
    shared = []
    made = ([each for each in record.read() if each not in (BEGUN, ENDED)] for record in records)
    for first, *others in zip(*made, strict=False):
        if any(other != first for other in others):
            break
        shared.append(dataclasses.replace(Import(**first), context=Context(**first["context"])))
    return shared


def count_modules(imports: Iterable[Import]) -> int:
    return sum(len(each.modules) for each in imports)


def is_installed(path: str) -> bool:
    """Whether a file is Python's, an installed package's or Trimtab's. An editable one is not."""
    return f"{path}/".startswith(_installed_folders())


def is_from_installed_package(name: str) -> bool:
    """Whether a module's top-level package exists and is installed. This imports nothing."""
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return False
    if spec is None or spec.origin in ("built-in", "frozen"):
        return spec is not None
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return bool(places) and all(map(is_installed, places))


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    python = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    return tuple(f"{folder}/" for folder in (*python, os.path.dirname(os.path.dirname(__file__))))

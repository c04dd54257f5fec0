"""A template: a fork of the launcher that imports what the workers did, and then forks new ones.

The launcher itself stays as it is, so it is never busy importing, and can always fork a worker that
has none of this. `preloader` decides when there is a template, and talks to it.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.launcher import imports, observe
from trimtab.launcher.imports import Context, Import, SharedFile
from trimtab.launcher.preloaded import Preloaded
from trimtab.launcher.replay import Replay
from trimtab.launcher.trial import IMPORT_SECONDS, Inputs, Trial
from trimtab.pod import processes
from trimtab.worker.runner import search_folder

MESSAGE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Built:
    """What a template tells its launcher, once it can fork workers."""

    imports: int
    modules: int
    obstacle: str  # why it has not made the next import, if there was one


def build(wanted: Sequence[Import], replay: Replay, per_worker: Mapping[str, str]) -> Built:
    """Make as many of the imports as are safe, in their order, and leave them with `replay`."""
    results = _in_fork(lambda file: Trial(per_worker, file).run(wanted))
    reason = results.pop() if results and isinstance(results[-1], str) else "crashes or hangs"
    obstacle = f"{wanted[len(results)].name} {reason}" if len(results) < len(wanted) else ""
    original, preloaded, collects = Context.current(()), [], gc.isenabled()
    gc.disable()  # see `forkserver.warm_up`
    for each, inputs in zip(wanted, results, strict=False):
        signal.alarm(IMPORT_SECONDS)
        each.context.enter(per_worker)
        preloaded.append(Preloaded(each, Inputs(**inputs), per_worker))
    signal.alarm(0)
    if gpu := observe.open_gpu():
        raise RuntimeError(f"an import opened {gpu}, though not in its trial")
    replay.hold(preloaded)
    original.enter({})
    gc.freeze()
    if collects:
        gc.enable()
    return Built(len(results), imports.count_modules(wanted[: len(results)]), obstacle)


def rehearse(arguments: Sequence[str], per_worker: Mapping[str, str]) -> list[Import]:
    """Return the imports with which the script's text begins, for a pod that has yet to run it."""

    def run(record: SharedFile) -> None:
        folder, is_module = search_folder(arguments), arguments[0] == "-m"
        script = f"{folder}/{arguments[1].replace('.', '/')}.py" if is_module else arguments[0]
        if not os.path.isfile(script):
            return
        sys.argv = [script, *arguments[2 if is_module else 1 :]]
        sys.path[:0] = [] if folder is None else [folder]
        trial = Trial(per_worker, SharedFile())
        replay = Replay(per_worker, SharedFile())  # after the trial's hooks, which are patches
        replay.start(record.path, sys.exit)
        for statement in _leading_imports(Path(script).read_bytes()):
            with trial.watching():
                exec(statement, {})

    with contextlib.closing(record := SharedFile()):
        _in_fork(lambda _: run(record))
        return imports.shared_by([record])


def _leading_imports(source: bytes) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names = [node.module]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        else:
            return
        if not all(map(imports.is_from_installed_package, names)):
            return
        yield ast.unparse(node)


def _in_fork(function: Callable[[SharedFile], None]) -> list[Any]:
    """Call a function in a silent fork, and return what it has appended, however it ended."""
    with contextlib.closing(file := SharedFile()):
        if not (pid := os.fork()):
            try:
                processes.die_with_parent(signal.SIGKILL)
                gc.disable()
                for descriptor in (0, 1, 2):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                function(file)
            except BaseException:
                file.append(f"fails with {traceback.format_exc(limit=0).strip()}")
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return file.read()


def serve(launcher: socket.socket) -> tuple[Any, socket.socket]:
    """Fork for each of the launcher's requests. Return only in a fork, with its request.

    A request comes with a socket for the answer, and the worker's stdout and stderr. The fork is
    made an orphan, which the launcher adopts, so that it is a child like any other worker.
    """
    while True:
        request, received, _, _ = socket.recv_fds(launcher, MESSAGE_BYTES, 3)
        if not request:
            os._exit(0)
        if not (parent := os.fork()):
            break
        for descriptor in received:
            os.close(descriptor)
        os.waitpid(parent, 0)
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    launcher.close()
    for target in (1, 2):
        os.dup2(received[target], target)
        os.close(received[target])
    return json.loads(request), socket.socket(fileno=received[0])

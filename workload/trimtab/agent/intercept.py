"""Catch the torchrun that a wrapper reaches, and run a nested launcher in its place.

A wrapper's Pythons load a `sitecustomize` of ours, which patches two functions as their modules are
imported. Scripts often overwrite PYTHONPATH, so a `torchrun` and an `accelerate` at the front of
PATH put it back. A torchrun that escapes both is caught by `Attempt.inspect`.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.agent import worker
from trimtab.agent.command import BOOT, Program, count_processes, split_python
from trimtab.agent.environment import for_launcher, read_config
from trimtab.agent.messages import PLAN_VARIABLE, SOCKET_VARIABLE

# Set for a wrapper but not for its workers, whose own calls of torchrun are their business.
_ENABLED = "TRIMTAB_INTERCEPT"

_SITECUSTOMIZE = """\
import os, runpy, sys

sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
if os.environ.get({enabled!r}) and sys.version_info >= (3, 10):
    runpy.run_path({boot!r})["load_package"]()
    from trimtab.agent import intercept

    intercept.install()

# The image may have a sitecustomize of its own, which this one hid.
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
"""

_SHIM = """\
#!/bin/sh
hooks={folder}
export PYTHONPATH="$hooks${{PYTHONPATH:+:$PYTHONPATH}}"
set -f; IFS=:
for folder in $PATH; do
  if [ "$folder" != "$hooks" ] && [ -x "$folder/{name}" ]; then exec "$folder/{name}" "$@"; fi
done
echo "{name}: not found" >&2
exit 127
"""


def environment() -> dict[str, str]:
    """Write the hooks beside the agent's socket; return the variables that turn them on."""
    folder = Path(os.environ[SOCKET_VARIABLE]).with_name("hooks")
    folder.mkdir(exist_ok=True)
    source = _SITECUSTOMIZE.format(folder=str(folder), enabled=_ENABLED, boot=BOOT)
    (folder / "sitecustomize.py").write_text(source)
    for name in ("torchrun", "accelerate"):
        (folder / name).write_text(_SHIM.format(folder=shlex.quote(str(folder)), name=name))
        (folder / name).chmod(0o755)
    paths = {"PATH": os.environ.get("PATH", os.defpath), "PYTHONPATH": os.environ.get("PYTHONPATH")}
    return {_ENABLED: "1"} | {
        name: f"{folder}:{rest}" if rest else str(folder) for name, rest in paths.items()
    }


def install() -> None:
    sys.meta_path.insert(0, _PatchOnImport())


def _patch_torchrun(module: Any) -> None:
    """Every way to start torchrun ends in `launch_agent`, with its flags parsed."""
    original = module.launch_agent

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **options: Any) -> Any:
        if getattr(entrypoint, "__name__", None) == "run_script_path":  # --run-path
            entrypoint = sys.executable
        if not isinstance(entrypoint, str):  # a function, which only this process can run
            return original(config, entrypoint, args, **options)
        command = [entrypoint, *map(str, args)]
        launcher, variables = _nested(command, str(config.nproc_per_node), config.role)
        if code := subprocess.call(launcher, env=variables, close_fds=False):
            sys.exit(code)
        return {}

    module.launch_agent = launch_agent


def _patch_accelerate(module: Any) -> None:
    """Where it sees no more than one GPU, `accelerate launch` starts the script by itself."""
    original = module.prepare_simple_launcher_cmd_env

    def prepare(args: Any) -> tuple[list[str], dict[str, str]]:
        command, accelerate_variables = original(args)
        launcher, variables = _nested(command, None, "default")
        variables |= accelerate_variables
        variables.pop(_ENABLED, None)
        return launcher, variables

    module.prepare_simple_launcher_cmd_env = prepare


def _watch_collectives(_: Any) -> None:
    """A wrapper may run the script itself, with no launcher that would do this."""
    worker.start_pulse(int(os.environ[PLAN_VARIABLE]))


def _nested(command: list[str], flag: str | None, role: str) -> tuple[list[str], dict[str, str]]:
    interpreter, arguments = split_python(command)
    processes = count_processes(read_config(), flag)
    program = Program(arguments, interpreter, processes, role, nested=True)
    variables = for_launcher(program)
    variables.pop(_ENABLED, None)
    return program.launcher_command(), variables


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._patches: dict[str, Callable[[Any], None]] = {
            "torch.distributed.launcher.api": _patch_torchrun,
            "accelerate.utils.launch": _patch_accelerate,
            "torch.distributed.distributed_c10d": _watch_collectives,
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        patch = self._patches.pop(name, None)  # so that the search below passes us by
        spec = importlib.util.find_spec(name) if patch else None
        if patch and spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec

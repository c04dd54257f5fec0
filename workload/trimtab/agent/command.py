"""Turn a container's command into the `Program` that the launcher runs."""

from __future__ import annotations

import argparse
import glob
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from trimtab.protocol import AgentConfig, encode

log = logging.getLogger(__name__)

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot.py")

_PYTHON = re.compile(r"python[0-9.]*t?")
_LAUNCHER_MODULES = ("torch.distributed.launch", "accelerate")

# torchrun's options, other than those that `_torchrun` reads. The Plan takes the place of the first
# group. The second changes no result, so it is dropped with a warning. Any other is refused.
_RENDEZVOUS_OPTIONS = (
    "nnodes", "node-rank", "master-addr", "master-port", "local-addr", "rdzv-backend",
    "rdzv-endpoint", "rdzv-id", "rdzv-conf", "max-restarts", "monitor-interval", "start-method",
)  # fmt: skip
_DROPPED_OPTIONS = (
    "log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs", "event-log-handler",
    "duplicate-stdout-filters", "duplicate-stderr-filters", "numa-binding", "signals-to-handle",
    "shutdown-timeout",
)  # fmt: skip
_SHORT_OPTIONS = {"module": "-m", "redirects": "-r", "tee": "-t"}


class CommandError(ValueError):
    """The command cannot be run as it is written."""


@dataclass(frozen=True)
class Program:
    """What a launcher starts."""

    arguments: tuple[str, ...]  # the whole command, or what follows the interpreter
    interpreter: tuple[str, ...] = ()  # Python and its flags, if that is what runs
    processes: int = 1  # workers in the pod
    role: str = "default"
    wrapper: bool = False  # it runs once, and is expected to start the workers itself
    nested: bool = False  # a wrapper asked for it, and waits for its exit code

    def launcher_command(self) -> list[str]:
        python = self.interpreter or (sys.executable,)
        return [*python, "-u", BOOT, "launcher", encode(self).decode().strip()]


def parse(command: Sequence[str], config: AgentConfig) -> Program:
    if not command:
        raise CommandError("the command is empty")
    if os.path.basename(command[0]) == "torchrun":
        return _torchrun(command[1:], (_interpreter_of(command[0]),), config)
    interpreter, arguments = split_python(command)
    module = arguments[1] if interpreter and arguments[0] == "-m" else ""
    if module == "torch.distributed.run":
        return _torchrun(arguments[2:], interpreter[:1], config)
    if interpreter and not any(f"{module}.".startswith(f"{m}.") for m in _LAUNCHER_MODULES):
        return Program(arguments, interpreter, count_processes(config))
    return Program(tuple(command), processes=count_processes(config), wrapper=True)


def count_processes(config: AgentConfig, flag: str | None = None) -> int:
    """The spec's count, else torchrun's flag, else the container's GPUs, else 1."""
    if config.processes:
        return config.processes
    if flag is None:
        return config.gpus or 1
    if flag in ("auto", "gpu"):
        return config.gpus or len(glob.glob("/dev/nvidia[0-9]*")) or 1
    if flag.isdecimal() and int(flag) > 0:
        return int(flag)
    # With "cpu", pods on different nodes could disagree about the size of the world.
    raise CommandError(
        f"--nproc-per-node={flag} is not supported: give a number, or set spec.processesPerNode"
    )


def split_python(command: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split off the interpreter and its flags. The rest is a script, `-m NAME` or `-c CODE`.

    Any other command is returned whole, after an empty interpreter.
    """
    python, *rest = command
    flags: list[str] = []
    while rest and _PYTHON.fullmatch(os.path.basename(python)):
        word, *rest = rest
        if not word.startswith("-"):
            return (python, *flags), (word, *rest)
        match = re.fullmatch(r"-([bBdEIOPqsSuv]*)(?:([cmWX])(.*))?", word, re.DOTALL)
        if not match or word == "-":
            break
        switches, option, value = match.groups()
        flags += [f"-{switches}"] if switches else []
        if option and not value:
            if not rest:
                break
            value, *rest = rest
        if option in ("c", "m"):
            return (python, *flags), (f"-{option}", value, *rest)
        flags += [f"-{option}", value] if option else []
    return (), tuple(command)


class _TorchrunParser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(prog="torchrun", add_help=False)
        for name in ("nproc-per-node", "role", *_RENDEZVOUS_OPTIONS, *_DROPPED_OPTIONS):
            default = os.environ.get("PET_" + name.replace("-", "_").upper())
            self.add_argument(*self._spellings(name), dest=name, default=default)
        for name in ("standalone", "module", "no-python", "run-path"):
            self.add_argument(*self._spellings(name), dest=name, action="store_true")
        self.add_argument("script")
        self.add_argument("arguments", nargs=argparse.REMAINDER)

    @staticmethod
    def _spellings(name: str) -> set[str]:
        return {f"--{name}", f"--{name.replace('-', '_')}", _SHORT_OPTIONS.get(name, f"--{name}")}

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"torchrun: {message}")


def _torchrun(words: Sequence[str], interpreter: tuple[str, ...], config: AgentConfig) -> Program:
    options = vars(_TorchrunParser().parse_args(words))
    for name in _DROPPED_OPTIONS:
        if options[name] is not None:
            log.warning("torchrun's --%s has no effect under Trimtab", name)
    arguments = (options["script"], *options["arguments"])
    if options["no-python"] and options["module"]:
        raise CommandError("torchrun: --no-python and --module exclude each other")
    if options["no-python"]:
        interpreter, arguments = split_python(arguments)
    elif options["module"]:
        arguments = ("-m", *arguments)
    processes = count_processes(config, options["nproc-per-node"])
    return Program(arguments, interpreter, processes, options["role"] or "default")


def _interpreter_of(script: str) -> str:
    """The Python that an installed script names, which is the one that has its torch."""
    try:
        with open(shutil.which(script) or script, errors="replace") as file:
            shebang = file.readline(4096).strip().removeprefix("#!")
    except OSError:
        return sys.executable
    known = _PYTHON.fullmatch(os.path.basename(shebang)) and os.path.exists(shebang)
    return shebang if known else sys.executable

"""Find out which imports a `template` may make ahead of time, by watching them in a fork.

The fork ends at the first import that does what forked workers could not share or undo, if possible
before it has done so. For each earlier one it notes the `Inputs` on which the result depends. Its
hooks cannot be removed, so no worker ever descends from it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import random
import signal
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NoReturn

from trimtab.launcher import observe
from trimtab.launcher.imports import Import, SharedFile, is_installed

IMPORT_SECONDS = 120  # after which an import counts as hung
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# By what they mean: audit events, of which Python raises one before each such action.
_FORBIDDEN = {
    "starts a process": (
        "subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec",
    ),
    "uses the network": (
        "socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname",
    ),
    "changes a file": ("os.remove", "os.rename", "os.rmdir", "os.symlink", "os.link", "os.chmod"),
    "changes the process": ("os.chdir", "resource.setrlimit", "sys.settrace", "sys.setprofile"),
}  # fmt: skip
_REASONS = {event: reason for reason, events in _FORBIDDEN.items() for event in events}
_ALLOCATOR_THREAD = "jemalloc_bg_thd"  # Arrow's. It only returns memory, and a fork does without


@dataclass
class Inputs:
    """What an import has looked at. It holds for a worker in which all of this is the same."""

    variables: list[str] = field(default_factory=list)
    all_variables: bool = False  # it listed them, or loaded native code, whose reads are unseen
    files: dict[str, str] = field(default_factory=dict)  # their `observe.stamp`
    searched: list[str] = field(default_factory=list)  # top-level modules, found or not
    local_matches: list[str] = field(default_factory=list)  # of those
    native: bool = False  # then it cannot be imported twice in one process


class Trial:
    """Hooks this process for good. Appends `Inputs` to `results`, and lastly perhaps a reason."""

    def __init__(self, per_worker: Mapping[str, str], results: SharedFile) -> None:
        self._per_worker, self._results = per_worker, results
        self._inputs: Inputs | None = None  # while an import runs
        self._listed: set[str] = set()  # variables whose next read may be part of a copy of all
        self._lent: list[weakref.ref[Any]] = []
        sys.dont_write_bytecode = True
        with contextlib.suppress(OSError):
            tempfile.gettempdir()  # its first call writes a file
        self._watch_variables()
        self._watch_files()
        self._forbid_calls()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def run(self, imports: Sequence[Import]) -> None:
        bindings = observe.Bindings(thorough=True)
        for each in imports:
            each.context.enter(self._per_worker)
            modules, state = set(sys.modules), _process_state()
            with self.watching() as inputs:
                each.run()
            self._check_process(state)
            if patched := bindings.patched() or min(modules - sys.modules.keys(), default=None):
                self._refuse(f"patches {patched}")
            if sorted(sys.modules.keys() - modules) != each.modules:
                self._refuse("imports other modules than it did in the worker")
            bindings.watch(each.modules)
            self._complete(inputs, each)
            self._results.append(inputs)

    @contextlib.contextmanager
    def watching(self) -> Iterator[Inputs]:
        """End the process if the block does what is forbidden, raises or hangs."""
        signal.alarm(IMPORT_SECONDS)
        self._inputs, self._listed = Inputs(), set()
        try:
            yield self._inputs
        except BaseException as error:
            self._refuse(f"raises {type(error).__name__}")
        self._inputs = None

    def _refuse(self, reason: str) -> NoReturn:
        self._inputs = None
        self._results.append(reason)
        os._exit(0)

    def _check_process(self, before: dict[str, object]) -> None:
        if gpu := observe.open_gpu():
            self._refuse(f"opens {gpu}")
        if any(value() is not None for value in self._lent):
            self._refuse("keeps a copy of the environment")
        for reason, value in _process_state().items():
            if value != before[reason]:
                self._refuse(reason)

    def _complete(self, inputs: Inputs, made: Import) -> None:
        for name in made.modules:
            if isinstance(path := observe.namespace(sys.modules[name]).get("__file__"), str):
                inputs.files[path] = ""
                standard = name in sys.stdlib_module_names
                inputs.native |= path.endswith(tuple(EXTENSION_SUFFIXES)) and not standard
        if inputs.native and made.late:
            self._refuse("loads native code after the script has begun its work")
        inputs.all_variables |= inputs.native
        # Installing or removing a package changes its folder.
        paths = {*inputs.files, *filter(is_installed, sys.path)}
        kernels = "/proc/", "/sys/", "/dev/"
        inputs.files = {path: observe.stamp(path) for path in paths if not path.startswith(kernels)}
        inputs.variables = sorted(set(inputs.variables))
        inputs.local_matches = observe.local_matches(inputs.searched)

    # Hooks.

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._inputs and "." not in name:
            self._inputs.searched.append(name)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._inputs:
            return
        if reason := _REASONS.get(event):
            self._refuse(reason)
        elif event == "open" and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            is_record = path.startswith(f"/proc/{os.getppid()}/fd/")  # of `template.rehearse`
            if arguments[2] & _WRITES and path != os.devnull and not is_record:
                self._refuse(f"writes {path}")
            if not path.endswith(".pyc"):  # its source counts
                self._inputs.files[path] = ""
        elif event == "os.mkdir" and not os.path.isdir(arguments[0]):
            self._refuse(f"makes the folder {arguments[0]}")
        elif event == "ctypes.dlopen" and arguments[0]:
            self._inputs.native = True
        elif event == "exec":
            path = getattr(arguments[0], "co_filename", "")
            if os.path.isfile(path) and not is_installed(path):
                self._refuse(f"runs {path}, which is not installed")

    def _watch_files(self) -> None:
        """Note the files whose existence an import tests, for which there is no audit event."""
        stat = os.stat

        def noting(path: Any, **options: Any) -> os.stat_result:
            try:
                return stat(path, **options)
            except FileNotFoundError:
                if self._inputs and not is_installed(name := os.fsdecode(path)):
                    self._inputs.files[name] = ""
                raise

        for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            supported.add(noting)
        vars(os)["stat"] = noting

    def _watch_variables(self) -> None:
        environ: Any = type(os.environ)
        get, iterate = environ.__getitem__, environ.__iter__

        def getting(mapping: Any, key: Any) -> Any:
            name = os.fsdecode(key)
            if self._inputs and name in self._per_worker:
                if name not in self._listed or isinstance(key, bytes):
                    self._refuse(f"reads {name}")
                self._listed.remove(name)
                return self._lend(name, get(mapping, key))
            if self._inputs:
                self._inputs.variables.append(name)
            return get(mapping, key)

        def listing(mapping: Any) -> Iterator[Any]:
            if self._inputs:
                self._inputs.all_variables = True
            self._listed = set(self._per_worker)
            yield from iterate(mapping)

        environ.__getitem__, environ.__iter__ = getting, listing

    def _lend(self, name: str, text: str) -> str:
        """Return a value that a loop over all variables may pass by, but neither use nor keep."""
        uses = "getattribute", "eq", "ne", "hash", "len", "int", "float", "str", "repr", "format"
        uses_too = "add", "radd", "contains", "getitem", "iter"
        methods = {f"__{use}__": self._refusing(f"reads {name}") for use in (*uses, *uses_too)}
        value: str = type("Lent", (str,), methods)(text)
        self._lent.append(weakref.ref(value))
        return value

    def _refusing(self, reason: str) -> Callable[..., NoReturn]:
        return lambda *_, **__: self._refuse(reason)

    def _forbid_calls(self) -> None:
        for accelerator in observe.accelerators():
            accelerator._lazy_init = self._refusing("opens a GPU")
        # Counting starts the driver, after which no fork can use it.
        if hasattr(native := sys.modules["torch"]._C, "_cuda_getDeviceCount"):
            native._cuda_getDeviceCount = self._refusing("asks the driver for GPUs")
        if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
            c10d._World.default_pg = property(self._refusing("looks at the process group"))
        # NumPy seeds its generators by this, and every worker would draw the same from them.
        vars(random)["_urandom"] = self._refusing("makes a random generator")


def _process_state() -> dict[str, object]:
    """Return what an import must leave as it is, by what a change would mean."""
    torch, numpy_random = sys.modules["torch"], sys.modules.get("numpy.random")
    numpy_state = numpy_random and numpy_random.get_state()
    numpy_state = numpy_state and (numpy_state[1].tolist(), *numpy_state[2:])
    generators = random.getstate(), torch.get_rng_state().tolist(), numpy_state
    backends = torch.backends
    settings = (
        observe.tensor_defaults(), torch.is_grad_enabled(), torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(), backends.cudnn.benchmark,
        backends.cudnn.deterministic, torch.get_float32_matmul_precision(),
    )  # fmt: skip
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return {
        "starts a thread": _lasting_threads(),
        "leaves a file or a socket open": observe.descriptors(),
        "draws random numbers or sets a seed": generators,
        "changes torch's settings": settings,
        "configures logging": (list(logging.root.handlers), logging.root.level),
        "handles a signal": (handlers, faulthandler.is_enabled()),
        "changes the process": (sys.getrecursionlimit(), list(sys.argv), list(sys.path_hooks)),
    }


def _lasting_threads() -> set[str]:
    """Return the threads that a fork would lack. Pools such as OpenBLAS's end before each fork."""

    def others() -> set[str]:
        found = set()
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                if (task / "comm").read_text().strip() != _ALLOCATOR_THREAD:
                    found.add(task.name)
        return found - {str(os.getpid())}

    if others():
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    return others()

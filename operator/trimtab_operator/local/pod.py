"""An agent's process that stands in for a pod. The local backend makes one for each of a job's."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import os
import shutil
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from trimtab import protocol
from trimtab_operator.api.spec import Spec
from trimtab_operator.api.variables import REFERENCE
from trimtab_operator.controller import agent_launch
from trimtab_operator.policy.snapshot import PodView, Termination

LOOPBACK = "127.0.0.1"
NODE = "localhost"
_KILL_SECONDS = 10.0


class LocalPod:
    """Does a kubelet's work for one agent: starts it, logs its output, and cleans up after it.

    `view` is the pod as the policy sees it, and `on_change` is called whenever that changes.
    """

    def __init__(
        self,
        name: str,
        spec: Spec,
        on_output: Callable[[str], None],
        on_change: Callable[[], None],
    ) -> None:
        self._spec, self._on_output, self._on_change = spec, on_output, on_change
        self._process: asyncio.subprocess.Process | None = None
        self._last_lines: deque[str] = deque(maxlen=40)
        now = time.time()
        self.view = PodView(name, now, spec.revision, NODE, now, LOOPBACK)

    async def start(self, agent_config: str, log: Path, gpus: Mapping[str, str]) -> None:
        """Start the agent, and append its output to `log`. A failure shows in `view`.

        `gpus` has the variables that choose its GPUs.
        """
        command, variables = (
            _command(self._spec),
            {**environment(self._spec, self.view.name), **gpus},
        )
        variables |= {
            protocol.CONFIG_VARIABLE: agent_config,
            protocol.POD_VARIABLE: self.view.name,
            protocol.ADDRESS_VARIABLE: LOOPBACK,
        }
        variables.pop(protocol.NODE_VARIABLE, None)  # so each pod counts as a node
        reader, writer = os.pipe()  # not asyncio's, with which `wait` outlasts the agent's orphans
        lifeline, self._lifeline = os.pipe()  # its closing tells the agent that the run has died
        variables[protocol.LIFELINE_VARIABLE] = str(lifeline)
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command,
                env=variables,
                cwd=self._spec.trainer.get("workingDir") or None,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                pass_fds=[lifeline],
                start_new_session=True,  # Ctrl-C is for the run, which stops its pods in order
            )
        except OSError:
            os.close(reader)
            self._end(agent_launch.python_not_found(agent_launch.interpreter(self._spec)))
            return
        finally:
            os.close(writer)
            os.close(lifeline)
        self._update(running_since=time.time())
        self._watcher = asyncio.create_task(self._watch(self._process, reader, log))

    def terminate(self) -> None:
        """Begin a graceful deletion, with SIGTERM."""
        self._update(
            delete_by=time.time() + self._spec.grace_seconds, termination=agent_launch.DELETED
        )
        if self._process and self._process.returncode is None:
            self._process.send_signal(signal.SIGTERM)

    async def kill(self) -> None:
        """Kill the agent, and wait until all of the pod's processes are gone."""
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await asyncio.shield(self._watcher)  # a cancellation must not end the clean-up

    async def _watch(self, process: asyncio.subprocess.Process, output: int, log: Path) -> None:
        copying = asyncio.create_task(self._copy_output(output, log))
        code = await process.wait()
        await asyncio.to_thread(_kill_leftovers, self.view.name)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(copying, timeout=2)
        exit_code = code if code >= 0 else 128 - code  # a signal, as a container runtime shows it
        self._end(agent_launch.agent_exited(exit_code, "".join(self._last_lines)))

    async def _copy_output(self, output: int, log: Path) -> None:
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(output, "rb")
        )
        with contextlib.closing(transport):
            partial = b""
            while data := await reader.read(1 << 16):
                # A lost log must not end the training.
                with contextlib.suppress(OSError), log.open("ab") as file:
                    file.write(data)
                lines = (partial + data).splitlines(keepends=True)
                partial = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
                for line in lines:
                    self._last_lines.append(line.decode(errors="replace"))
                    self._on_output(self._last_lines[-1])

    def _end(self, termination: Termination) -> None:
        os.close(self._lifeline)
        self._update(termination=self.view.termination or termination, exited=True, finished=True)

    def _update(self, **changes: object) -> None:
        self.view = dataclasses.replace(self.view, **changes)  # type: ignore[arg-type]
        self._on_change()


def environment(spec: Spec, pod: str = "") -> dict[str, str]:
    """Return a pod's variables: the template's, over this process's, over some defaults."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    defaults |= {"NCCL_HOSTID": pod, "NCCL_IB_DISABLE": "1"}
    if spec.nodes > 1:  # the nodes share this machine's cores
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults | dict(os.environ) | _declared(spec)


def _command(spec: Spec) -> list[str]:
    command = agent_launch.agent_command(spec, os.path.dirname(protocol.__path__[0]))
    return [_expand(word, _declared(spec)) for word in command]


def _declared(spec: Spec) -> dict[str, str]:
    declared: dict[str, str] = {}
    for entry in spec.trainer.get("env") or []:
        if "valueFrom" not in entry:
            declared[entry["name"]] = _expand(entry.get("value") or "", declared)
        elif entry["name"] in os.environ:
            declared[entry["name"]] = os.environ[entry["name"]]
    return declared


def _expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand $(NAME) references. As in Kubernetes, an unknown name stays as it is."""
    return REFERENCE.sub(lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def _kill_leftovers(pod: str) -> None:
    """Kill the pod's other processes, as the end of a container would. Their environment tells."""
    deadline, killed = time.monotonic() + _KILL_SECONDS, set[psutil.Process]()
    # Repeat, for those forked meanwhile. A dying process has no environment, so it is remembered.
    while killed := {each for each in killed | _processes_of(pod) if _kill(each)}:
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)


def _processes_of(pod: str) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():  # `process_iter` shares its results between threads
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).environ().get(protocol.POD_VARIABLE) == pod:
                found.add(process)
    return found


def _kill(process: psutil.Process) -> bool:
    """Kill a process, and return whether it may still be alive."""
    with contextlib.suppress(psutil.Error):
        process.kill()
        return process.status() != psutil.STATUS_ZOMBIE
    return False


# A virtual environment is the user's choice even without torch: a wrapper may install into it.
_IS_USABLE = (
    "import importlib.util, sys; "
    "sys.exit(sys.prefix == sys.base_prefix and not importlib.util.find_spec('torch'))"
)


def needs_own_python(spec: Spec) -> bool:
    """Return whether PATH has no Python that could train, while Trimtab's own could."""
    python = agent_launch.interpreter(spec)
    sets_path = any(each["name"] == "PATH" for each in spec.trainer.get("env") or [])
    if os.sep in python or sets_path or not importlib.util.find_spec("torch"):
        return False
    try:
        result = subprocess.run(
            [python, "-c", _IS_USABLE],
            cwd=spec.trainer.get("workingDir") or None,  # pyenv's choice depends on it
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError:  # none is there, or the working folder is not, which the run reports
        return not shutil.which(python)
    return result.returncode != 0

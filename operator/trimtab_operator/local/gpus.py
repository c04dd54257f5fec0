"""Share this machine's GPUs among a run's pods, as a device plugin would. `backend` calls this.

Every pod's local rank 0 takes the first GPU that it sees. So each pod sees all of them, but
starting at another one. Where there are too few, pods take turns on the same.
"""

import os
import subprocess
from collections.abc import Mapping

from trimtab import protocol
from trimtab_operator.api.spec import Spec
from trimtab_operator.controller import agent_launch

_DRIVERS = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"  # NVIDIA's, AMD's, and that of WSL
_COUNT = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from trimtab import devices; print(len(devices.gpus()))"
)


def count(python: str, environment: Mapping[str, str]) -> int:
    """Return how many GPUs that Python's torch sees, or 0 if it cannot say."""
    command = [python, "-c", _COUNT, os.path.dirname(protocol.__path__[0])]
    try:
        output = subprocess.check_output(
            command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        return int(output.split()[-1])
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError):
        return 0


class GpuShares:
    """The order in which each pod sees the GPUs. `environment` is the pods' own."""

    def __init__(self, spec: Spec, environment: Mapping[str, str]) -> None:
        hip = "HIP_VISIBLE_DEVICES"  # on ROCm it overrides the other
        self._variable = hip if environment.get(hip) else "CUDA_VISIBLE_DEVICES"
        listed, pods = environment.get(self._variable), spec.nodes + spec.spares
        # Counting imports torch, which takes seconds.
        worth_counting = pods > 1 and listed != "" and any(map(os.path.exists, _DRIVERS))
        found = count(agent_launch.interpreter(spec), environment) if worth_counting else 0
        self._gpus = listed.split(",")[:found] if listed else list(map(str, range(found)))
        self._each = spec.processes_per_node or spec.gpus or max(found // pods, 1)
        self._slots: dict[str, int] = {}

    def assign(self, pod: str, running: set[str]) -> dict[str, str]:
        """Return a new pod's variables. It takes the first share that no `running` pod has."""
        self._slots = {name: slot for name, slot in self._slots.items() if name in running}
        self._slots[pod] = min({*range(len(self._slots) + 1)} - {*self._slots.values()})
        if not self._gpus:
            return {}
        first = self._slots[pod] * self._each % len(self._gpus)
        return {self._variable: ",".join(self._gpus[first:] + self._gpus[:first])}

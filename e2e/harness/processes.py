"""A container's processes, seen from its node.

From there a signal reaches even the container's process 1, which ignores SIGKILL and SIGSTOP
sent from inside, and the image needs no tools.
"""

from dataclasses import dataclass

from e2e.harness.cluster import Cluster

# A line per process whose cgroup names the container $1. One may exit at any point.
LIST = r"""
for file in $(grep -ls "$1" /proc/[0-9]*/cgroup); do
  cd "${file%/cgroup}" || continue
  fields=$(awk '/^State:/ {s = $2} /^PPid:/ {p = $2} /^NSpid:/ {print $2, $NF, p, s}' status)
  [ -z "$fields" ] || printf '%s %s\n' "$fields" "$(tr '\0\n' '  ' <cmdline)"
done
"""


@dataclass(frozen=True)
class Process:
    pid: int  # As the container sees it.
    parent: int  # Likewise; 0 if the parent is outside.
    state: str  # As in ps: R, S, T for stopped, Z.
    command: str
    pid_on_node: int


def list_processes(cluster: Cluster, node: str, container_id: str) -> list[Process]:
    output = cluster.on_node(node, "sh", "-c", LIST, "sh", container_id)
    rows = [line.split(" ", 4) for line in output.splitlines()]
    pid_inside = {on_node: int(pid) for on_node, pid, *_ in rows}
    processes = [
        Process(int(pid), pid_inside.get(parent, 0), state, command.strip(), int(on_node))
        for on_node, pid, parent, state, command in rows
    ]
    return sorted(processes, key=lambda process: process.pid)

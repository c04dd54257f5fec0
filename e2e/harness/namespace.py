"""A tenant's namespace: restricted Pod Security, shared storage and a training image."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import Signals

from e2e.harness.cluster import Cluster
from e2e.harness.commands import CommandError, Kubectl, Object
from e2e.harness.processes import Process, list_processes
from e2e.harness.telemetry import GPUS_PER_NODE
from e2e.harness.waiting import wait_until

TRAINER_IMAGE = "localhost/trainer:e2e"
SHARED_MOUNT = "/shared"


class Namespace(Kubectl):
    def __init__(self, cluster: Cluster, name: str) -> None:
        super().__init__(f"--namespace={name}")
        self.cluster = cluster
        self.name = name
        # What pods made from pod_template see as SHARED_MOUNT, on whichever node.
        self.shared = cluster.work_directory / "state/shared" / name

    def create(self) -> None:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.kubectl("wait", "--for=create", "serviceaccount/default")

    def create_volumes(self) -> None:
        self.shared.mkdir()
        self.shared.chmod(0o777)
        self._create_volume("shared", self.shared)
        self._create_volume("packages", self.cluster.work_directory / "trainer")

    def delete(self) -> None:
        """Begin its deletion. From then on, the operator can create no pod in it."""
        self.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "pv", f"--selector=namespace={self.name}", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--now", "--wait=false")

    def wait_until_empty(self) -> None:
        wait_until(f"the pods of {self.name} to go", self.pod_names, lambda names: not names)

    def pod_names(self, *flags: str) -> list[str]:
        return [pod["metadata"]["name"] for pod in self.items("pods", *flags)]

    def pod_template(
        self, *command: str, gpus: int = GPUS_PER_NODE, env: dict[str, str] | None = None
    ) -> Object:
        """A training pod that runs `command` in SHARED_MOUNT. By default it fills a node."""
        container = {
            "name": "trainer",
            "image": TRAINER_IMAGE,
            "command": list(command),
            "workingDir": SHARED_MOUNT,
            "env": [{"name": name, "value": value} for name, value in (env or {}).items()],
            "resources": {"limits": {"nvidia.com/gpu": gpus} if gpus else {}},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "shared", "mountPath": SHARED_MOUNT},
                {"name": "packages", "mountPath": "/opt/trainer", "readOnly": True},
            ],
        }
        return {
            "spec": {
                "containers": [container],
                "securityContext": {
                    "runAsNonRoot": True,
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
                "volumes": [
                    {"name": name, "persistentVolumeClaim": {"claimName": name}}
                    for name in ("shared", "packages")
                ],
            }
        }

    def processes(self, pod: str) -> list[Process]:
        """Those of the pod's first container, by pid."""
        return list_processes(self.cluster, *self._locate(pod))

    def signal(self, pod: str, signal: Signals, pid: int = 1) -> None:
        """Signal a process of the pod's first container, by the pid that it has there."""
        node, container_id = self._locate(pod)
        running = {p.pid: p.pid_on_node for p in list_processes(self.cluster, node, container_id)}
        assert pid in running, f"{pod} has no process {pid}, only {list(running)}"
        self.cluster.on_node(node, "sh", "-c", f"kill -{signal.value} {running[pid]}")

    @contextmanager
    def port_forward(self, target: str, port: int) -> Iterator[int]:
        """Yield a loopback port that leads to `target`, such as service/trimtab."""
        command = ["kubectl", f"--namespace={self.name}", "port-forward", target, f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                listening = re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())
                assert listening, f"could not forward a port to {target}"
                yield int(listening[1])
            finally:
                process.terminate()

    def describe(self) -> Iterator[tuple[str, str]]:
        """Titled sections that say what happened here."""
        yield "jobs", self._best_effort("get", "trainingjobs", "--output=yaml")
        yield "pods", self._best_effort("get", "pods", "--output=wide")
        yield "events", self._best_effort("events")
        for pod in self.items("pods"):
            name = pod["metadata"]["name"]
            yield (
                f"log of {name}",
                self._best_effort("logs", name, "--all-containers", "--tail=200"),
            )
            if any(status["restartCount"] for status in pod["status"].get("containerStatuses", [])):
                yield f"earlier log of {name}", self._best_effort("logs", name, "-p", "--tail=200")

    def _best_effort(self, *args: str) -> str:
        """kubectl's output or its error, and soon, even if it asks a dead node."""
        try:
            return self.kubectl(*args, "--request-timeout=5s")
        except CommandError as error:
            return error.stderr

    def _locate(self, pod: str) -> tuple[str, str]:
        found = self.get("pod", pod)
        first = found["spec"]["containers"][0]["name"]
        (status,) = (s for s in found["status"]["containerStatuses"] if s["name"] == first)
        return found["spec"]["nodeName"], status["containerID"].partition("://")[2]

    def _create_volume(self, claim: str, path: Path) -> None:
        """Restricted Pod Security forbids a hostPath in a pod, but not one behind a claim."""
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume = {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": f"{self.name}-{claim}", "labels": {"namespace": self.name}},
            "spec": {
                **common,
                "capacity": size,
                "claimRef": {"namespace": self.name, "name": claim},
                "hostPath": {"path": str(path), "type": "Directory"},
            },
        }
        request = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": claim},
            "spec": {**common, "resources": {"requests": size}},
        }
        self.apply({"apiVersion": "v1", "kind": "List", "items": [volume, request]})

"""A Helm release of the chart."""

import json
from pathlib import Path
from signal import SIGKILL

from e2e.harness.commands import Object
from e2e.harness.namespace import Namespace
from e2e.harness.waiting import wait_until

CHART = Path(__file__).parents[2] / "charts/trimtab"


class Release:
    """`name` must contain "trimtab": the chart's objects are then named just like the release."""

    def __init__(self, namespace: Namespace, name: str, values: Object) -> None:
        self.namespace = namespace
        self.name = name
        self._values = values

    def install(self, *flags: str, chart: Path = CHART) -> None:
        """Install or upgrade. Flags such as --set override the values, until the next call."""
        self._helm("upgrade", "--install", self.name, chart, "--values=-", *flags)

    def uninstall(self) -> None:
        """With no hook, which needs an image that can run."""
        self._helm("uninstall", self.name, "--ignore-not-found", "--no-hooks")

    def pod(self) -> str:
        """The name of the operator's pod."""
        pods = self.namespace.items("pods", f"--selector=app.kubernetes.io/instance={self.name}")
        names = [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]
        return str(names[0])

    def logs(self) -> str:
        return self.namespace.kubectl("logs", self.pod())

    def kill(self) -> None:
        """End the operator with no warning. A new one starts; this does not wait for it."""
        pod = self.pod()
        self.namespace.signal(pod, SIGKILL)
        # A new pod, since the kubelet would restart this one later and later with each kill.
        self.namespace.kubectl("delete", "pod", pod, "--now", "--wait=false")

    def stop(self) -> int:
        """Scale the operator away, and return its exit code."""
        pod = self.pod()
        patch = ("patch", "pod", pod, "--type=merge", "--patch")
        self.namespace.kubectl(*patch, '{"metadata": {"finalizers": ["e2e.trimtab.dev/exit"]}}')
        try:
            self.namespace.kubectl("scale", "deployment", self.name, "--replicas=0")
            ended = wait_until(
                "the operator to exit", lambda: self._container(pod)["state"]["terminated"]
            )
        finally:
            self.namespace.kubectl(*patch, '{"metadata": {"finalizers": null}}')
        return int(ended["exitCode"])

    def start(self) -> None:
        self.namespace.kubectl("scale", "deployment", self.name, "--replicas=1")
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.namespace.kubectl("rollout", "status", "deployment", self.name, "--timeout=2m")
        wait_until(
            "the operator to be ready",
            lambda: self._container(self.pod()),
            lambda container: container["ready"],
            timeout=120,
        )

    def _container(self, pod: str) -> Object:
        status: Object = self.namespace.get("pod", pod)["status"]["containerStatuses"][0]
        return status

    def _helm(self, *args: object) -> None:
        where = f"--namespace={self.namespace.name}"
        self.namespace.cluster.helm(*args, where, stdin=json.dumps(self._values))

"""The cluster as a whole: its nodes, and what can be done to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.harness.commands import Kubectl, run
from e2e.harness.telemetry import Exporter, Prometheus
from e2e.harness.waiting import wait_until

CLUSTER_SH = Path(__file__).parents[1] / "cluster.sh"
ROLE_LABEL = "e2e.trimtab.dev/role"


class Cluster(Kubectl):
    """Four GPU nodes for tests to break, and a system node that they leave alone.

    What differs between providers is behind cluster.sh.
    """

    def __init__(self, provider: str, work_directory: Path, prometheus_url: str) -> None:
        super().__init__()
        self.provider = provider
        self.work_directory = work_directory
        self.nodes = self._node_names(f"--selector={ROLE_LABEL}=gpu")
        (self.system_node,) = self._node_names(f"--selector={ROLE_LABEL}=system")
        self.prometheus = Prometheus(prometheus_url)
        self.exporters = {
            node: Exporter(node, work_directory / "state/exporters" / node, self.prometheus)
            for node in self.nodes
        }
        self._killed: set[str] = set()

    def helm(self, *args: object, stdin: str = "") -> str:
        return run("helm", *args, stdin=stdin)

    def load_release(self) -> Path:
        """Put the last release's image on the nodes, and return the folder of its sources."""
        run(CLUSTER_SH, "load-release")
        return self.work_directory / "released"

    def on_node(self, node: str, *command: object) -> str:
        return run(CLUSTER_SH, "on", node, *command)

    def kill_node(self, node: str) -> None:
        """Cut its power. Nobody is told: peers and the API server hear only silence."""
        self._killed.add(node)
        run(CLUSTER_SH, "kill", node)

    def start_node(self, node: str) -> None:
        """Boot a killed node, and wait until it takes pods."""
        run(CLUSTER_SH, "start", node)
        self._killed.discard(node)

    @contextmanager
    def fault(self, verb: str, node: str, *amount: object) -> Iterator[None]:
        """Hold one of the lab's faults: freeze, throttle, loss, rxdrop, slow or partition."""
        run(CLUSTER_SH, verb, node, *amount)
        try:
            yield
        finally:
            run(CLUSTER_SH, *(("thaw", node) if verb == "freeze" else (verb, node, "off")))

    @contextmanager
    def outage(self, daemon: str) -> Iterator[None]:
        """Keep the lab's kube-apiserver or prometheus dead, and then wait until it answers."""
        run(CLUSTER_SH, "outage", daemon)
        try:
            yield
        finally:
            run(CLUSTER_SH, "outage", daemon, "off")
            if daemon == "prometheus":
                wait_until("Prometheus", self.prometheus.is_ready, timeout=120)
            else:
                wait_until(
                    "the API server", lambda: self.kubectl("get", "--raw=/readyz"), timeout=120
                )

    def is_ready(self, node: str) -> bool:
        conditions = self.get("node", node)["status"]["conditions"]
        return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)

    def cordoned(self) -> list[str]:
        return self._node_names("--field-selector=spec.unschedulable=true")

    def restore(self) -> None:
        """Undo what a test did to the nodes."""
        for node in sorted(self._killed):
            self.start_node(node)
        for exporter in self.exporters.values():
            exporter.reset()
        # Uncordoning comes last, or the operator would answer the old series with a new cordon.
        for exporter in self.exporters.values():
            exporter.wait_until_scraped()
        for node in self.cordoned():
            self.kubectl("uncordon", node)

    def _node_names(self, selector: str) -> list[str]:
        return sorted(node["metadata"]["name"] for node in self.items("nodes", selector))

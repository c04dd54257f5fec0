"""What telemetry says of each node: collect, and then detect."""

from collections.abc import Iterable, Mapping

from trimtab_operator.policy.health import detect
from trimtab_operator.policy.signals import PERSISTENCE_SECONDS, Reading
from trimtab_operator.telemetry.collect import collect
from trimtab_operator.telemetry.origin import Node
from trimtab_operator.telemetry.prometheus import PrometheusSettings


def read(
    settings: PrometheusSettings,
    nodes: Mapping[str, Node] | None,
    at: float | None = None,
    *,
    jobs: Iterable[frozenset[str]] = (),
    persistence: float = PERSISTENCE_SECONDS,
) -> dict[str, Reading]:
    """Blocks, and raises PrometheusError. `jobs` holds the nodes of each running job."""
    running = list(jobs)
    machines = collect(settings, nodes, at, jobs=running, persistence=persistence)
    return detect(machines, running, persistence)

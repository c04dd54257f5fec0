"""One pass over the whole cluster: four queries, and a Reading for each node that reports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from trimtab_operator.policy.signals import PERSISTENCE_SECONDS, Fault, Reading, event_key
from trimtab_operator.telemetry import xid
from trimtab_operator.telemetry.origin import IDENTITY, Directory, Node, Origin
from trimtab_operator.telemetry.prometheus import PrometheusSettings, Series, connect

# Not DCGM's aggregate counter, which remembers errors that were repaired long ago.
ECC = ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "(amd_)?gpu_ecc_uncorrect_total")
SIGNS_OF_LIFE = (
    *ECC,
    *xid.TEMPERATURES,
    *(name for metric in xid.METRICS for name in metric.names),
    "(amd_)?gpu_(health|clock|junction_temperature|edge_temperature)",
)

ByOrigin = dict[Origin, list[Series]]


@dataclass
class _Draft:
    exporters: set[str] = field(default_factory=set)
    faults: dict[str, Fault] = field(default_factory=dict)
    shown: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)

    def add_gpu(self, origin: Origin) -> None:
        self.exporters.add(origin.exporter)
        self.sources.add(f"{origin.gpu}/xid")  # for a reported GPU, no series means no XID

    def add_ecc(self, origin: Origin, count: int) -> None:
        source = f"{origin.gpu}/ecc"
        self.sources.add(source)
        if count > 0:
            key = event_key(source, count)
            errors = "error" if count == 1 else "errors"
            self.faults[key] = Fault(key, f"{origin.gpu} has {count} uncorrectable ECC {errors}.")

    def add_xids(self, origin: Origin, codes: xid.Codes) -> None:
        for code in sorted(codes.seen):
            key = event_key(f"{origin.gpu}/xid", code)
            self.shown.add(key)
            # An exporter that is gone cannot say whether the GPU has been reset since.
            if code in codes.fresh and origin.exporter in self.exporters:
                evidence = f"{origin.gpu} reported fatal XID {code}."
                self.faults[key] = Fault(key, evidence, symptom=f"XID {code}")

    def finish(self) -> Reading:
        stale = frozenset(self.shown - self.faults.keys())
        return Reading(tuple(self.faults.values()), stale, frozenset(self.sources))


def read(
    settings: PrometheusSettings,
    nodes: Mapping[str, Node] | None,
    at: float | None = None,
    *,
    jobs: Iterable[frozenset[str]] = (),
    persistence: float = PERSISTENCE_SECONDS,
) -> dict[str, Reading]:
    """Blocks, and raises PrometheusError. `nodes` has an entry for each node that exists."""
    directory = Directory({name: node.addresses for name, node in (nodes or {}).items()})
    with connect(settings) as prometheus:

        def ask(expression: str) -> ByOrigin:
            return _by_origin(prometheus.query(expression, at), directory)

        gpus = ask(f"count by ({IDENTITY}) ({prometheus.select(*SIGNS_OF_LIFE)})")
        counters = ask(f"max by ({IDENTITY}) ({prometheus.select(*ECC)} >= 0 < {xid.LOWEST_BLANK})")
        histories = {metric: ask(metric.history(prometheus)) for metric in xid.METRICS}

    drafts: defaultdict[str, _Draft] = defaultdict(_Draft)
    for origin in gpus:
        drafts[origin.node].add_gpu(origin)
    for origin, series in counters.items():
        drafts[origin.node].add_ecc(origin, int(max(each.value[1] for each in series)))
    for metric, history in histories.items():
        for origin, series in history.items():
            drafts[origin.node].add_xids(origin, metric.replay(series))
    return {node: draft.finish() for node, draft in drafts.items() if draft.exporters}


def _by_origin(result: Iterable[Series], directory: Directory) -> ByOrigin:
    """In a fixed order, so that a node's evidence does not change from pass to pass."""
    grouped = defaultdict(list)
    for series in result:
        if origin := directory.origin(series.labels):
            grouped[origin].append(series)
    return {origin: grouped[origin] for origin in sorted(grouped)}

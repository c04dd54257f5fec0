"""Which GPU series count as evidence: those of the exporters that the administrator selected.

Under `honorLabels`, the series of a GPU in use has its workload's namespace, and the selector does
not match it. But Prometheus writes `up` itself, always with the exporter's labels. So a series also
counts if the `up` of its scrape target matches.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from trimtab_operator.telemetry.labels import NODE_LABELS, Labels, ScrapeTarget, target_of
from trimtab_operator.telemetry.prometheus import Prometheus, PrometheusSettings, Series
from trimtab_operator.telemetry.promql import Queries, one_of, seen_within, selector, union
from trimtab_operator.telemetry.signals import GPU_SIGNS
from trimtab_operator.telemetry.xid import WINDOW_SECONDS

_WORKLOAD_LABELS = ("namespace", "pod", "container")  # which a GPU exporter sets too
_RENAMING_SECONDS = 24 * 3600  # only a GPU in use shows that its job renames, and all may be idle

_recent = partial(seen_within, WINDOW_SECONDS, by="cluster,job,instance,namespace")
_recent_by_node = partial(
    seen_within, WINDOW_SECONDS, by=",".join((*ScrapeTarget._fields, *NODE_LABELS))
)

_Source = tuple[ScrapeTarget, tuple[str, ...]]


def _source_of(labels: Labels) -> _Source:
    """Tell exporters apart. Without `instance` a job's all share one target, but not one node."""
    target = target_of(labels)
    return target, () if target.instance else tuple(labels.get(name, "") for name in NODE_LABELS)


@dataclass(frozen=True)
class Trust:
    """How to query and filter GPU series, so that no tenant's series can cordon a node."""

    matchers: Mapping[str, str]  # for the queries, whose answers must then pass `filter_trusted`
    targets: frozenset[ScrapeTarget] = frozenset()  # those whose series count in any namespace
    namespaces: frozenset[str] = frozenset()  # those that the selector matches
    partly_selected: frozenset[_Source] = frozenset()  # exporters whose own series may be left out

    def filter_trusted(self, result: list[Series]) -> list[Series]:
        """Return the series that count as evidence."""
        if not self.targets:
            return result
        return [each for each in result if self._trusts(each.labels)]

    def is_partly_selected(self, labels: Labels) -> bool:
        """Return whether the exporter of this series may have others that do not count."""
        return _source_of(labels) in self.partly_selected

    def _trusts(self, labels: Labels) -> bool:
        return labels.get("namespace", "") in self.namespaces or target_of(labels) in self.targets


def establish(prometheus: Prometheus, settings: PrometheusSettings, at: float) -> Trust:
    """Return whose series count at the Unix time `at`. Each `TelemetrySession` begins with this."""
    selected = settings.exporters
    workload = [(label, regex) for label, regex in selected.items() if label in _WORKLOAD_LABELS]
    if not workload:
        return Trust(selected)
    rest = {label: regex for label, regex in selected.items() if label not in _WORKLOAD_LABELS}
    anywhere, chosen = Queries(settings, rest), Queries(settings, selected)
    asked = [_recent_by_node(anywhere.selectors(GPU_SIGNS, unless=[each])) for each in workload]
    left_out = {_source_of(each.labels) for each in prometheus.query(asked, at)}
    if not left_out or dict(workload).keys() != {"namespace"}:
        return Trust(selected, partly_selected=frozenset(left_out))

    signs = union(chosen.selectors(GPU_SIGNS))
    jobs = [("job", one_of(target.job for target, _ in left_out))]
    renamed = chosen.selectors(GPU_SIGNS, [("exported_namespace", ".+")])
    queries = {
        "own": _recent([selector("up", list(selected.items()))]),
        "others": _recent([selector("up", [*rest.items(), *jobs], unless=workload)]),
        "signs": f"count by (cluster,job,namespace) ({signs})",
        "renamed": seen_within(_RENAMING_SECONDS, renamed, by="job"),
    }
    own, others, shown, not_honouring = (
        [each.labels for each in result] for result in prometheus.query_all(queries, at).values()
    )
    # A tenant may give its own target an exporter's job and instance, or its series alone.
    # The first leaves another `up`. The second shows where the job does not honour labels.
    shared = set(map(target_of, others))
    renaming = {each.get("job", "") for each in not_honouring}
    left_out = {(target, node) for target, node in left_out if target.job not in renaming}
    targets = {t for t in map(target_of, own) if t.instance and t.job not in renaming} - shared
    if targets.isdisjoint(target for target, _ in left_out):
        return Trust(selected, partly_selected=frozenset(left_out))
    trusted = [*own, *shown]
    return Trust(
        # So that a tenant's job cannot swell the answers.
        {"job": one_of(each.get("job", "") for each in trusted)} | rest,
        frozenset(targets),
        frozenset(each.get("namespace", "") for each in trusted),
        frozenset((target, node) for target, node in left_out if target not in targets),
    )

"""What only the past can tell `collect`: new XIDs, GPUs that have gone, and lost series."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trimtab_operator.policy.health.from_prometheus.stats import NodeStats, Xids
from trimtab_operator.telemetry import windows, xid
from trimtab_operator.telemetry.aggregates import PARTITIONING, SLICE, Aggregates, Devices
from trimtab_operator.telemetry.labels import (
    HOST_LABELS,
    Labels,
    NodeIdentity,
    gpu_name,
    model_of,
    target_of,
    work_of,
)
from trimtab_operator.telemetry.prometheus import Result
from trimtab_operator.telemetry.promql import Matchers, Queries, for_devices, one_of, over, span
from trimtab_operator.telemetry.session import TelemetrySession
from trimtab_operator.telemetry.signals import GPU_SIGNS, SIGNS_OF_LIFE, WATCHED_SIGNALS, DeviceKind
from trimtab_operator.telemetry.windows import FRESH_SECONDS

LOOK_BACK_SECONDS = 24 * 3600
MAX_NODES = 64  # whose day is read in one poll

GpuLabels = Mapping[str, Labels]  # of a node's GPUs, by name


def read_history(
    session: TelemetrySession, aggregates: Aggregates, unwatched: float
) -> dict[str, NodeStats]:
    """Return the statistics of each node that has GPUs or XIDs, with only its history filled in.

    `unwatched` is for how many seconds before now an XID may have gone unnoticed.
    """
    queries = session.queries
    present: defaultdict[str, dict[str, Labels]] = defaultdict(dict)
    for (node, name), gpu in aggregates.devices[DeviceKind.GPU].items():
        present[node][name] = gpu.labels
    nodes = _to_count(present, session.nodes)
    asked = {m.signal: m.history(queries, aggregates.with_xids[m]) for m in xid.METRICS}
    asked |= {"day": [], "lately": []}
    recently = windows.look_back(session.persistence)
    for signs, sparse in ((SIGNS_OF_LIFE[DeviceKind.GPU], False), (GPU_SIGNS, True)):
        own = [node for node in nodes if (node in aggregates.sparse) == sparse]
        series = [labels for node in own for labels in present[node].values()]
        asked["day"] += _seen_in_a_day(queries, signs, series)
        for name in signs:
            asked["lately"] += queries.samples(name, recently, series, HOST_LABELS)
    answers = session.query(asked)

    xids: defaultdict[str, dict[str, Xids]] = defaultdict(dict)
    for metric in xid.METRICS:
        by_gpu = session.by_device(answers[metric.signal], DeviceKind.GPU)
        for (exporter, name), moments in by_gpu.items():
            codes, others = metric.replay(moments), xids[exporter.node].get(name, Xids())
            # An exporter that is gone cannot say whether the GPU has been reset since.
            fresh = codes.fresh if exporter in aggregates.exporters else frozenset()
            xids[exporter.node][name] = Xids(others.seen | codes.seen, others.fresh | fresh)
    for node, name, code in _missed_xids(session, aggregates, unwatched):
        known = xids[node].get(name, Xids())
        xids[node][name] = Xids(known.seen | {code}, known.fresh | {code})

    stats = {node: NodeStats(node, xids=own) for node, own in xids.items()}
    day, lately = (session.resolver.by_node(answers[each]) for each in ("day", "lately"))
    for node, gpus in present.items():
        hides_gpus = _hides_gpus(session, list(gpus.values()), day[node])
        stats[node] = NodeStats(node, xids=xids[node], hides_gpus=hides_gpus)
    for node in nodes:
        stats[node] = _count_gpus(session, stats[node], present[node], day[node], lately[node])
    return stats


def _missed_xids(
    session: TelemetrySession, aggregates: Aggregates, unwatched: float
) -> Iterator[tuple[str, str, int]]:
    """Yield each older code that still shows, with its node and GPU.

    One that was dealt with at the time is among its node's handled events for as long as it shows.
    One that came to several nodes together is left out: their job may have ended since, and it is
    the job that tells software's XIDs from the hardware's.
    """
    if unwatched <= xid.WINDOW_SECONDS:
        return
    seconds = min(unwatched + xid.WINDOW_SECONDS, LOOK_BACK_SECONDS)
    query = xid.GAUGE.history(session.queries, aggregates.with_xids[xid.GAUGE], seconds)
    onsets = [
        (exporter.node, name, code, time)
        for _, exporter, name, own in session.query_devices(DeviceKind.GPU, {"xid": query})
        if exporter in aggregates.exporters
        for code, time in xid.onsets(own).items()
    ]
    for node, name, code, time in onsets:
        alike = {n for n, _, c, t in onsets if c == code and abs(t - time) <= xid.WINDOW_SECONDS}
        if alike == {node}:
            yield node, name, code


def _to_count(present: Mapping[str, GpuLabels], known: Mapping[str, NodeIdentity]) -> list[str]:
    """Return all of a small fleet, or the nodes of a large one that most look short of a GPU."""
    models = {node: model_of(next(iter(own.values()))) for node, own in present.items()}
    most: defaultdict[str, int] = defaultdict(int)
    for node, own in present.items():
        most[models[node]] = max(most[models[node]], len(own))

    def signs(node: str) -> tuple[bool, ...]:
        count, capacity = len(present[node]), known.get(node, NodeIdentity()).gpus
        odd = count.bit_count() > 1
        return count < capacity < 2 * count, odd, count < capacity, count < most[models[node]]

    nodes = [node for node in sorted(present) if len(present) <= MAX_NODES or any(signs(node))]
    return sorted(nodes, key=signs, reverse=True)[:MAX_NODES]


def _seen_in_a_day(queries: Queries, signs: Sequence[str], series: Sequence[Labels]) -> list[str]:
    def seen(only: Matchers) -> str:
        last = over("last_over_time", LOOK_BACK_SECONDS)
        return queries.by_device(signs, last, only, keep=[PARTITIONING, SLICE])

    # By each label in turn, since an exporter that restarts keeps only some of them.
    named = {label: [each for each in series if each.get(label)] for label in HOST_LABELS}
    return [query for label, own in named.items() for query in for_devices(own, [label], seen)]


def _same_machine(present: GpuLabels, day: Sequence[Labels]) -> list[Labels]:
    """Return those of the GPUs seen under a node's name that this machine had.

    Another machine may have had the name. And AMD's exporter numbers partitions as GPUs, whose
    layout may have changed.
    """
    targets = {target_of(each) for each in day if gpu_name(each) in present}
    kinds = {(each.get("cluster"), each.get(PARTITIONING)) for each in present.values()}
    return [
        each
        for each in day
        if target_of(each) in targets and (each.get("cluster"), each.get(PARTITIONING)) in kinds
    ]


def _hides_gpus(session: TelemetrySession, gpus: Sequence[Labels], day: Result) -> bool:
    """Return whether a healthy GPU of the node may have no series."""
    if any(map(session.trust.is_partly_selected, gpus)):
        return True
    # Where it names the pods that share a GPU, dcgm-exporter may leave out a GPU that has none.
    sliced = any(SLICE in each for each in (*gpus, *(series.labels for series in day)))
    return sliced and all(map(work_of, gpus))


def _count_gpus(
    session: TelemetrySession, stats: NodeStats, present: GpuLabels, day: Result, lately: Result
) -> NodeStats:
    """Add how many GPUs a node has had in a day, and since when any have been gone."""
    seen = _same_machine(present, [series.labels for series in day])
    at, persistence = session.at, session.persistence
    # By index, since a GPU that replaces another has its own UUID.
    indices = {gpu_name(each): each["gpu"] for each in seen if "gpu" in each}
    slots = len({indices.get(name, name) for name in map(gpu_name, seen)})
    times: defaultdict[str, set[float]] = defaultdict(set)
    for series in lately:
        times[gpu_name(series.labels)].update(time for time, _ in series.values)
    siblings = [sorted(times[name]) for name in present if times[name]]
    newest = max((own[-1] for own in siblings), default=at)
    long_ago = at - windows.look_back(persistence)
    gone = {gpu_name(each) for each in seen} - present.keys()
    vanished = {name: max(0, newest - max(times[name], default=long_ago)) for name in gone}
    since = min((windows.unbroken_since(own, at, persistence) for own in siblings), default=at)
    watched = max(0, min([newest - since, *vanished.values()]))
    return replace(stats, slots=slots, vanished=vanished, watched_seconds=watched)


def find_lost_series(
    session: TelemetrySession, devices: Mapping[DeviceKind, Devices]
) -> defaultdict[str, set[str]]:
    """Return, by cordoned node, the devices that have fewer series than at its last fault.

    A signal is the largest of several series. If the one that showed a fault is dropped, the others
    still read zero, which would pass for a repair. Series are counted and not compared by name,
    since an exporter's upgrade may rename them.
    """
    lost = defaultdict(set)
    for kind in WATCHED_SIGNALS:
        examples = {node: each.labels for (node, _), each in devices[kind].items()}
        asked = {
            (node, moment): _count_series(session.queries, kind, labels, seconds_ago)
            for node, labels in examples.items()
            if (known := session.nodes.get(node)) and known.faulted_at is not None
            for moment, seconds_ago in (("then", session.at - known.faulted_at), ("now", 0))
        }
        counts: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        for (node, moment), exporter, name, own in session.query_devices(kind, asked):
            if exporter.node == node:
                found = len({each.labels.get("term") for each in own})
                counts[moment][node, name] = max(counts[moment][node, name], found)
        for node, name in counts["then"] - counts["now"]:
            lost[node].add(name)
    return lost


def _count_series(queries: Queries, kind: DeviceKind, labels: Labels, seconds_ago: float) -> str:
    """Return PromQL for the series of one node's devices, told apart by the label `term`."""
    # By the node's name where there is one, since an exporter that restarts keeps that.
    only = [(label, one_of([labels[label]])) for label in HOST_LABELS if label in labels][:1]
    recent = span(FRESH_SECONDS) + (f" offset {seconds_ago:.0f}s" if seconds_ago >= 1 else "")
    return queries.by_device(
        WATCHED_SIGNALS[kind], lambda _, own: f"count_over_time({own}{recent})", only, ["term"]
    )

"""The second look: every sample of the few devices whose means were odd."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from trimtab_operator.policy.health import Window
from trimtab_operator.policy.health.links import FLAP_WINDOWS
from trimtab_operator.policy.health.peers import USED_PACKETS
from trimtab_operator.telemetry import windows
from trimtab_operator.telemetry.history import LOOK_BACK_SECONDS
from trimtab_operator.telemetry.origin import Directory, Exporter
from trimtab_operator.telemetry.overview import WHERE, Device, Devices, name_of
from trimtab_operator.telemetry.prometheus import Prometheus, Series
from trimtab_operator.telemetry.promql import DEVICE, Matchers, Queries, among, span
from trimtab_operator.telemetry.table import Signal, Source, Subject

# NVIDIA's reasons for a lower clock: a hardware slowdown, heat (two bits) and the power brake;
# then idleness, a clock setting and the power cap.
HARMFUL_REASONS, HARMLESS_REASONS = 0xE8, 0x7
HARMFUL, HARMLESS = "harmfulReasons", "harmlessReasons"

_SIGNALS = {
    Subject.GPU: [
        *("activity", "smActivity", "clock", "temperature", "power", "powerLimit"),
        *("throttleReasons", "thermalThrottle", "powerThrottle"),
        *("pcieErrors", "pcieWidth", "interconnectErrors"),
    ],
    Subject.PORT: [
        *("linkUp", "linkSpeed", "receivedPackets", "sentPackets", "receiveLoss", "sendLoss"),
        *("linkErrors", "linkFlaps", "rdmaRetransmits"),
    ],
    Subject.HOST: ["tcpSegments", "tcpRetransmits"],
}

Scraped = dict[str, dict[float, float]]  # one device's values, by metric and time


def look(
    prometheus: Prometheus,
    queries: Queries,
    directory: Directory,
    chosen: Mapping[Subject, Devices],
    at: float,
    persistence: float,
) -> None:
    """Replace the means of these devices with whole Windows."""
    only = {
        subject: among([each.labels for each in own.values()], (*WHERE, *DEVICE[subject]))
        for subject, own in chosen.items()
    }
    reach = windows.reach(persistence)
    reaches = dict.fromkeys(Subject, reach) | {Subject.PORT: max(reach, FLAP_WINDOWS * persistence)}
    contents = {
        query: names
        for subject in Subject
        for query, names in queries.samples(
            _SIGNALS[subject], reaches[subject], only[subject]
        ).items()
    }
    day = _ports_in_a_day(queries, only[Subject.PORT])
    answers = prometheus.query_all({query: query for query in contents} | day, at)

    found: defaultdict[tuple[Subject, str, str], defaultdict[str, list[Window]]]
    found = defaultdict(lambda: defaultdict(list))
    reader = _Reader(at, persistence)
    for query, names in contents.items():
        subject = queries.table[names[0]].subject
        for (exporter, device), scraped in _by_device(answers[query], subject, directory).items():
            if known := chosen[subject].get((exporter.node, device)):
                for name in names:
                    for key, window in reader.read(name, queries.table[name], scraped, known):
                        found[subject, exporter.node, device][key].append(window)
    for (subject, node, device), signals in found.items():
        merged = ((name, windows.largest(own)) for name, own in signals.items())
        chosen[subject][node, device].signals.update({n: w for n, w in merged if w})
    _note_the_day({name: answers[name] for name in day}, chosen[Subject.PORT], directory)


@dataclass(frozen=True)
class _Reader:
    at: float
    persistence: float

    def read(
        self, name: str, signal: Signal, scraped: Scraped, device: Device
    ) -> Iterable[tuple[str, Window]]:
        for source in signal.sources:
            samples = self._samples(signal, source, scraped)
            if name == "linkFlaps":
                device.downs = max(
                    device.downs or (), windows.event_ages(samples, self.at), key=len
                )
                continue
            for key, decode in _DECODERS.get(name, {name: float}).items():
                decoded = [(time, decode(value)) for time, value in samples]
                window = windows.window(decoded, signal.counter, self.persistence, self.at)
                if window and source.per:
                    ticks = self._samples(signal, Source(metric=source.per), scraped)
                    clock = windows.window(ticks, True, self.persistence, self.at)
                    window = windows.ratio(window, clock, floor=1e-9)
                if window:
                    yield key, window

    def _samples(self, signal: Signal, source: Source, scraped: Scraped) -> windows.Samples:
        own = sorted(scraped.get(source.metric, {}).items())
        scaled = ((time, value * source.scale) for time, value in own)
        return [sample for sample in scaled if signal.is_plausible(sample[1])]


_DECODERS: dict[str, dict[str, Callable[[float], float]]] = {
    "throttleReasons": {
        HARMFUL: lambda reasons: bool(int(reasons) & HARMFUL_REASONS),
        HARMLESS: lambda reasons: bool(int(reasons) & HARMLESS_REASONS),
    },
    "linkUp": {"linkUp": lambda state: state >= 1},
}


def _by_device(
    result: Iterable[Series], subject: Subject, directory: Directory
) -> dict[tuple[Exporter, str], Scraped]:
    """This joins the series that a GPU's changing workload labels split."""
    grouped: defaultdict[tuple[Exporter, str], Scraped] = defaultdict(dict)
    for series in result:
        if exporter := directory.exporter(series.labels):
            scraped = grouped[exporter, name_of(subject, series.labels)]
            values = scraped.setdefault(series.labels["__name__"], {})
            for time, value in series.values:
                if not windows.is_blank(value):
                    values[time] = max(value, values.get(time, value))
    return grouped


def _ports_in_a_day(queries: Queries, only: Matchers) -> dict[str, str]:
    def over_a_day(name: str, function: str) -> str:
        day = span(LOOK_BACK_SECONDS)
        return queries.by_device([name], lambda s, own: f"{function}({own}{day}) * {s.scale}", only)

    return {
        "linkSpeed": over_a_day("linkSpeed", "max_over_time"),
        "linkUp": over_a_day("linkUp", "max_over_time"),
        "receivedPackets": over_a_day("receivedPackets", "increase"),
    }


def _note_the_day(
    answers: Mapping[str, list[Series]], ports: Devices, directory: Directory
) -> None:
    most: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for name, result in answers.items():
        for series in result:
            if exporter := directory.exporter(series.labels):
                own = most[exporter.node, name_of(Subject.PORT, series.labels)]
                own[name] = max(series.value[1], own.get(name, 0))
    # A day of chatter on an unused port may add up to a minute's use, but not to an hour's.
    enough = USED_PACKETS * 3600
    for key in most.keys() & ports.keys():
        own, port = most[key], ports[key]
        port.best_speed = own.get("linkSpeed")
        port.was_used = own.get("linkUp", 1) >= 1 and own.get("receivedPackets", enough) >= enough

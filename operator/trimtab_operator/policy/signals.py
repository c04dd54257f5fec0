"""What telemetry says about a node, in no vendor's terms.

A node that does not report has no Reading: it is neither healthy nor guilty.
"""

from dataclasses import dataclass

from trimtab.protocol import UUID_PREFIX


def event_key(source: str, value: int) -> str:
    """Names one event, the same from pass to pass: a counter or gauge, and the value it took."""
    return f"{source}={value}"


def gpu_of(key: str) -> str | None:
    """The UUID of the GPU that had this event, if its exporter gives one."""
    return key.partition("/")[0] if key.startswith(UUID_PREFIX) else None


@dataclass(frozen=True)
class Fault:
    """A hard fault: one that is enough, alone, to take a node out of service."""

    key: str
    evidence: str
    symptom: str | None = None  # set if software can cause it too, on many nodes at once


@dataclass(frozen=True)
class Reading:
    faults: tuple[Fault, ...] = ()
    stale: frozenset[str] = frozenset()  # keys of events that still show, but no longer count
    sources: frozenset[str] = frozenset()  # the counters and gauges whose state is known

    def is_over(self, key: str) -> bool:
        """Whether an event is known to have ended, so that the same key would be a new one."""
        source = key.rpartition("=")[0]
        showing = key in self.stale or any(fault.key == key for fault in self.faults)
        return source in self.sources and not showing

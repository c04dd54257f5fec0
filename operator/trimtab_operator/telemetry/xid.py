"""Which XIDs are fatal, and which of them are new.

dcgm-exporter shows a GPU's last XID until it restarts, so a code's presence says nothing of its
age. A code is fresh only if, within the window, the GPU was reported without it and then with it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from trimtab_operator.policy.signals import FATAL_XIDS
from trimtab_operator.telemetry.origin import IDENTITY
from trimtab_operator.telemetry.prometheus import Prometheus, Series

WINDOW = "15m"
STEP = "5s"  # the longest that a scraped code goes unseen
LOWEST_BLANK = 2147483632  # DCGM's stand-ins for "no value" start here

TEMPERATURES = ("DCGM_FI_DEV_GPU_TEMP", "DCGM_FI_DEV_GPU_TEMP_CELSIUS")


@dataclass(frozen=True)
class Codes:
    """One GPU's fatal XIDs in the window."""

    seen: frozenset[int]
    fresh: frozenset[int]


@dataclass(frozen=True)
class XidMetric:
    names: tuple[str, ...]
    sticky: bool  # its value is the last code; otherwise it counts recent ones, by `xid` label

    def history(self, prometheus: Prometheus) -> str:
        """PromQL for the moments at which each GPU showed each code (labelled `xid`), and at
        which it was reported at all (unlabelled). GPUs that showed no code are left out."""
        own = prometheus.select(*self.names)
        if self.sticky:
            shown = f'count_values by ({IDENTITY}) ("xid", {own} != 0)'
        else:
            shown = f"count by ({IDENTITY},xid) ({own} > 0 < {LOWEST_BLANK})"
        reported = f"count by ({IDENTITY}) ({prometheus.select(*TEMPERATURES, *self.names)})"
        troubled = " or ".join(
            f"max_over_time({prometheus.select(name)}[{WINDOW}] @ end()) > 0" for name in self.names
        )
        return f"(({shown} or {reported}) and on (UUID) ({troubled}))[{WINDOW}:{STEP}]"

    def replay(self, history: Iterable[Series]) -> Codes:
        """Walk through one GPU's history, as one exporter told it."""
        moments: defaultdict[float, set[str]] = defaultdict(set)
        for series in history:
            label = {series.labels["xid"]} if "xid" in series.labels else set()
            for time, _ in series.values:
                moments[time] |= label
        seen: set[int] = set()
        fresh: set[int] = set()
        before: set[int] | None = None
        for _, shown in sorted(moments.items()):
            codes = {int(code) for code in shown if code.isdecimal() and int(code) < LOWEST_BLANK}
            if shown and not codes:  # a blank or NaN, which tells nothing new
                codes = before or set()
            if self.sticky and not codes:  # only a reset clears the gauge
                seen, fresh = set(), set()
            seen |= codes
            if before is not None:
                fresh |= codes - before
            before = codes
        return Codes(FATAL_XIDS & seen, FATAL_XIDS & fresh)


METRICS = (
    XidMetric(("DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_XID_ERROR"), sticky=True),
    XidMetric(("DCGM_EXP_XID_ERRORS_COUNT",), sticky=False),
)

"""Which XIDs are fatal, and which of them are new.

dcgm-exporter shows a GPU's last XID until it restarts, so a code's presence says nothing of its
age. A code is fresh only if, within the window, the GPU was reported without it and then with it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trimtab_operator.policy.health import Xids
from trimtab_operator.policy.signals import FATAL_XIDS
from trimtab_operator.telemetry.origin import NODE_LABELS, PLACE, Labels
from trimtab_operator.telemetry.prometheus import Series
from trimtab_operator.telemetry.promql import DEVICE, Queries, among, either
from trimtab_operator.telemetry.table import LOWEST_BLANK, Subject

WINDOW = "15m"
STEP = "5s"  # a code that shows for less may go unseen

_BY = ",".join((*PLACE, *DEVICE[Subject.GPU]))


@dataclass(frozen=True)
class XidMetric:
    signal: str
    sticky: bool  # its value is the last code; otherwise it counts recent ones, by `xid` label

    def screen(self, queries: Queries) -> str:
        """PromQL for the highest code that each GPU showed, or may have shown, in the window."""
        fatal = [] if self.sticky else [("xid", "|".join(map(str, sorted(FATAL_XIDS))))]
        return queries.by_device(
            [self.signal], lambda _, series: f"max_over_time({series}[{WINDOW}])", fatal
        )

    def is_troubled(self, screened: Series) -> bool:
        return screened.value[1] >= (min(FATAL_XIDS) if self.sticky else 1)

    def history(self, queries: Queries, troubled: Sequence[Labels]) -> tuple[str, str]:
        """PromQL for the moments at which these GPUs showed each code (labelled `xid`), and at
        which they were reported at all (unlabelled). A subquery's steps stop short of now, so a
        second query is for that moment."""
        only = among(troubled, (*NODE_LABELS, "instance", "UUID"))
        own = either(queries.selectors([self.signal], only))
        if self.sticky:
            shown = f'count_values by ({_BY}) ("xid", ({own}) != 0)'
        else:
            shown = f"count by ({_BY},xid) (({own}) > 0 < {LOWEST_BLANK})"
        anything = either(queries.selectors(["temperature", self.signal], only))
        now = f"{shown} or count by ({_BY}) ({anything})"
        return f"({now})[{WINDOW}:{STEP}]", now

    def replay(self, history: Iterable[Series]) -> Xids:
        """Walk through one GPU's history, as one exporter told it."""
        moments: defaultdict[float, set[str]] = defaultdict(set)
        for series in history:
            label = {series.labels["xid"]} if "xid" in series.labels else set()
            for time, _ in series.values or [series.value]:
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
        return Xids(FATAL_XIDS & seen, FATAL_XIDS & fresh)


METRICS = (XidMetric("xid", sticky=True), XidMetric("xidCount", sticky=False))

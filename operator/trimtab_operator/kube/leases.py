"""Notice a dead node sooner than Kubernetes does, by its kubelet's Lease.

It is the second witness for a silent pod that has no peers to wait for it. Leases change all the
time, so they are read only while some pod is silent.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from trimtab_operator.kube.client import Api, ApiError

log = logging.getLogger(__name__)

_PATH = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_POLL_SECONDS = 3.0
_LAPSE_SECONDS = 24.0  # a kubelet renews every 10 s


class Leases:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._renewals: dict[str, tuple[str, float]] = {}  # the value, and when we first saw it
        self.lapsed: set[str] = set()

    async def run(self, wanted: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                leases = (await self._api.request("GET", _PATH))["items"] if wanted() else []
            except ApiError as error:  # kubelets may be cut off from it too, so start afresh
                log.warning("could not read the nodes' leases: %s", error)
                leases = []
            renewed = {each["metadata"]["name"]: each["spec"].get("renewTime") for each in leases}
            self.note(renewed, time.monotonic())

    def note(self, renewed: dict[str, str], now: float) -> None:
        """Only our own clock is used: a node's may be wrong."""
        earlier, self._renewals = self._renewals, {}
        for node, value in renewed.items():
            unchanged = node in earlier and earlier[node][0] == value
            self._renewals[node] = earlier[node] if unchanged else (value, now)
        self.lapsed = {n for n, (_, seen) in self._renewals.items() if now - seen >= _LAPSE_SECONDS}

"""The nodes' loop: read Prometheus, let `policy.quarantine` decide, and patch the Nodes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from trimtab_operator.kube.cache import Cache
from trimtab_operator.kube.client import Api, ApiError
from trimtab_operator.policy import quarantine
from trimtab_operator.policy.quarantine import (
    CORDONED_LABEL,
    RECORD_ANNOTATION,
    CordonSettings,
    Memory,
    Notice,
    Reason,
    Write,
)
from trimtab_operator.policy.signals import Reading
from trimtab_operator.policy.snapshot import Problem
from trimtab_operator.telemetry.prometheus import PrometheusError, PrometheusSettings
from trimtab_operator.telemetry.readings import read

logger = logging.getLogger(__name__)

AVAILABLE = Problem("Available", "Prometheus has GPU telemetry for this cluster's nodes.")
NO_EXPORTERS = Problem(
    "NoExporters",
    "Prometheus has no GPU series that match prometheus.exporters and name a Node. "
    "Check that it scrapes the GPU exporter, and the labels of its series.",
)


class Fleet:
    def __init__(
        self,
        api: Api,
        nodes: Cache,
        cordon: CordonSettings,
        prometheus: PrometheusSettings,
        job_nodes: Callable[[], Iterable[frozenset[str]]],
        on_change: Callable[[], None],
    ) -> None:
        self.telemetry: Problem | None = None  # None when off, and before the first pass
        self._api = api
        self._nodes = nodes
        self._cordon = cordon
        self._prometheus = prometheus
        self._job_nodes = job_nodes
        self._on_change = on_change
        self._memories: dict[str, Memory] = {}
        # The resourceVersion that each cordon was sent for. Once the cache shows another, the
        # patch has either landed, and shows too, or never can.
        self._sent: dict[str, str] = {}
        self._announced: object = (None, {})

    def fault(self, node: str) -> str | None:
        """The evidence of a hardware fault that no person has waved through."""
        raw = self._nodes.named(node)
        if raw is None:
            return None
        memory = self._memories.get(node, Memory())
        return quarantine.fault_of(self._view(raw), memory, self._cordon)

    def gpu_faults(self, node: str) -> dict[str, str] | None:
        """That evidence by UUID, if the fault and the cordon are about single GPUs."""
        raw, memory = self._nodes.named(node), self._memories.get(node, Memory())
        return quarantine.gpu_faults(self._view(raw), memory, self._cordon) if raw else None

    async def run(self) -> None:
        while True:
            try:
                await self.run_pass()
            except Exception:
                logger.exception("A pass over the nodes failed; the next will try again")
            await asyncio.sleep(self._prometheus.interval_seconds)

    async def run_pass(self) -> None:
        readings = await self._read()
        nodes = {raw["metadata"]["name"]: raw for raw in self._nodes.values()}
        self._sent = {name: version for name, version in self._sent.items() if name in nodes}
        views = [self._view(raw) for raw in nodes.values()]
        decisions = quarantine.decide(
            views, readings, self._job_nodes(), self._memories, self._cordon, time.time()
        )
        self._memories = {name: decision.memory for name, decision in decisions.items()}
        for name, decision in decisions.items():
            if decision.write:
                await self._write(nodes[name], decision.write)
            for notice in decision.notices:
                await self._post(nodes[name], notice)
        self._announce(nodes)

    async def _read(self) -> dict[str, Reading]:
        if not self._prometheus.url:
            return {}
        addresses = {
            raw["metadata"]["name"]: [
                each["address"] for each in raw.get("status", {}).get("addresses") or ()
            ]
            for raw in self._nodes.values()
        }
        try:
            readings = await asyncio.to_thread(read, self._prometheus, addresses)
            state = AVAILABLE if readings else NO_EXPORTERS
        except PrometheusError as error:
            readings, state = {}, Problem(error.reason, str(error))
        if state != self.telemetry:
            logger.log(logging.INFO if readings else logging.WARNING, "%s", state.message)
        self.telemetry = state
        return readings

    def _view(self, raw: dict[str, Any]) -> quarantine.Node:
        metadata = raw["metadata"]
        annotations = metadata.get("annotations") or {}
        return quarantine.Node(
            name=metadata["name"],
            labels=metadata.get("labels") or {},
            unschedulable=raw.get("spec", {}).get("unschedulable", False),
            record=quarantine.parse_record(annotations.get(RECORD_ANNOTATION)),
            in_doubt=self._sent.get(metadata["name"]) == metadata["resourceVersion"],
        )

    async def _write(self, raw: dict[str, Any], write: Write) -> None:
        """One patch, which applies only to the very Node that the decision saw."""
        name, version = raw["metadata"]["name"], raw["metadata"]["resourceVersion"]
        record = write.record
        text = record.model_dump_json(by_alias=True, exclude_none=True)
        blank = not (record.cordon or record.handled)
        patch: dict[str, Any] = {
            "metadata": {
                "resourceVersion": version,
                "annotations": {RECORD_ANNOTATION: None if blank else text},
                "labels": {CORDONED_LABEL: "true" if record.cordon else None},
            }
        }
        if record.cordon:
            patch["spec"] = {"unschedulable": True}
            self._sent[name] = version
        try:
            self._nodes.put(await self._api.request("PATCH", f"/api/v1/nodes/{name}", patch))
        except ApiError as error:
            level = logging.DEBUG if error.status in (404, 409) else logging.WARNING
            logger.log(level, "Node %s waits for the next pass: %s", name, error)
            return
        if write.notice:
            await self._post(raw, write.notice)

    async def _post(self, raw: dict[str, Any], notice: Notice) -> None:
        logger.info("Node %s: %s: %s", raw["metadata"]["name"], notice.reason, notice.message)
        about = {"apiVersion": "v1", "kind": "Node", "metadata": raw["metadata"]}
        warning = notice.reason is not Reason.RELEASED
        await self._api.event(about, notice.reason.value, notice.message, warning=warning)

    def _announce(self, names: Iterable[str]) -> None:
        """Wake the jobs if they would now see something else."""
        faults = {n: (fault, self.gpu_faults(n)) for n in names if (fault := self.fault(n))}
        visible = (self.telemetry, faults)
        if visible != self._announced:
            self._on_change()
            self._announced = visible

"""The series that Prometheus would hold after scraping each node's exporters."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.fleet.sensors import Sensors, Signals
from benchmarks.fleet.world import GPUS, PORTS, TICK, Model, World

Labels = dict[str, str]
Page = dict[str, np.ndarray]  # by metric, its value at each tick; NaN where it has none

EPOCH = 1_750_000_000
SENTINELS = np.array([np.nan, 2147483632, 140737488355328, 9223372036854775794])
_STALE = np.array(0x7FF0000000000002, np.uint64).view(np.float64)  # Prometheus' marker

# Each field's old name, its new one, and the factor between their units.
_RENAMED = {
    "DEV_GPU_UTIL": ("DEV_GPU_UTIL_RATIO", 0.01),
    "PROF_SM_ACTIVE": ("PROF_SM_UTIL_RATIO", 1),
    "DEV_SM_CLOCK": ("DEV_SM_CLOCK_HERTZ", 1e6),
    "DEV_THERMAL_VIOLATION": ("DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL", 1e-9),
    "DEV_POWER_VIOLATION": ("DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL", 1e-9),
    "DEV_GPU_TEMP": ("DEV_GPU_TEMP_CELSIUS", 1),
    "DEV_POWER_USAGE": ("DEV_BOARD_POWER_WATTS", 1),
    "DEV_ENFORCED_POWER_LIMIT": ("DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS", 1),
    "DEV_ROW_REMAP_FAILURE": ("DEV_ROW_REMAP_FAILED", 1),
    "DEV_XID_ERRORS": ("DEV_XID_ERROR", 1),
    "DEV_PCIE_REPLAY_COUNTER": ("DEV_PCIE_REPLAY_TOTAL", 1),
    "DEV_NVLINK_ERROR_DL_CRC": ("DEV_NVLINK_CRC_ERROR_TOTAL", 1),
}


@dataclass(frozen=True)
class Series:
    labels: Labels
    times: np.ndarray
    values: np.ndarray


def address(node: int) -> str:
    return f"10.0.{node // 250}.{node % 250 + 1}"


def scraped_at(node: int, tick: int | np.ndarray) -> float | np.ndarray:
    """When that tick's values first reach Prometheus. Each node has its own phase."""
    return EPOCH + tick * TICK + node * 7.3 % 15


def series(world: World, sensors: Sensors, node: int) -> Iterator[Series]:
    yield from _of_gpus(world, sensors.gpus, node)
    yield from _of_host(world, sensors.ports, node)


def _scrapes(labels: Labels, node: int, values: np.ndarray, repeats: int = 1) -> Iterator[Series]:
    times = scraped_at(node, np.arange(len(values) * repeats) / repeats)
    values = np.repeat(values.astype(np.float64), repeats)
    there = ~np.isnan(values)
    ended = ~there & np.append(False, there[:-1])
    if there.any():
        yield Series(labels, times[there | ended], np.where(ended, _STALE, values)[there | ended])


def _of_gpus(world: World, signals: Signals, node: int) -> Iterator[Series]:
    model, work, lit = world.models[node], world.work[node], world.gpus_dark[node] == 0
    lives, repeats = np.cumsum(world.restarts[node]), 1 if model.is_amd else 2
    for life in np.unique(lives).astype(int):
        target = {"job": model.exporter, "instance": f"10.{life + 1}.0.{node}:9400"}
        target |= {"namespace": "gpu-operator", "pod": f"exporter-{node}-{life}"}
        alive = lives == life
        yield from _scrapes({"__name__": "up", **target}, node, np.where(alive, lit, np.nan))
        for gpu in range(GPUS):
            own = {name: values[node, gpu] * alive for name, values in signals.items()}
            page = (_amd if model.is_amd else _dcgm)(world, own, node, gpu)
            labels = target | _identity(model, world.names[node], node, gpu)
            for job in np.unique(work[alive]).astype(int):
                shown = alive & lit & (work == job) & (world.gone[node, gpu] == 0)
                pod = {"exported_namespace": "training", "exported_pod": f"job{job}-{node}"}
                for metric, values in page.items():
                    named = {"__name__": metric, **labels, **(pod if job >= 0 else {})}
                    named |= {"clock_type": "system"} if metric.endswith("gpu_clock") else {}
                    yield from _scrapes(named, node, np.where(shown, values, np.nan), repeats)


def _identity(model: Model, name: str, node: int, gpu: int) -> Labels:
    if model.is_amd:
        return {"hostname": name, "gpu_id": str(gpu), "card_model": model.name}
    host = "Hostname" if model.exporter == "dcgm" else "hostname"
    identity = f"GPU-{uuid.UUID(int=node * GPUS + gpu)}"
    return {host: name, "gpu": str(gpu), "UUID": identity, "modelName": model.name}


def _total(rate: np.ndarray) -> np.ndarray:
    return np.cumsum(rate, dtype=np.float64) * TICK


def _dcgm(world: World, own: Signals, node: int, gpu: int) -> Page:
    """As with the chart's counters file, less the fields that detection does not read."""
    page = {
        "DEV_GPU_UTIL": 100 * own["activity"],
        "PROF_SM_ACTIVE": own["sm_activity"],
        "DEV_SM_CLOCK": own["clock"],
        "DEV_CLOCKS_EVENT_REASONS": own["reasons"],
        "DEV_THERMAL_VIOLATION": 1e9 * _total(own["thermal"]),
        "DEV_POWER_VIOLATION": 1e9 * _total(own["capped"]),
        "DEV_GPU_TEMP": own["temperature"],
        "DEV_POWER_USAGE": own["power"],
        "DEV_ENFORCED_POWER_LIMIT": own["power_limit"],
        "DEV_ECC_DBE_VOL_TOTAL": world.ecc[node, gpu],
        "DEV_ROW_REMAP_FAILURE": world.remap_failed[node, gpu],
        "DEV_XID_ERRORS": world.xid[node, gpu],
        "DEV_PCIE_REPLAY_COUNTER": _total(own["pcie_errors"]),
        "DEV_PCIE_LINK_WIDTH": own["pcie_width"],
        "DEV_NVLINK_ERROR_DL_CRC": _total(own["interconnect_errors"]),
    }
    if world.models[node].exporter == "dcgm-4.9":
        page["DEV_XID_ERRORS"] = np.where(world.xid[node, gpu] > 0, world.xid[node, gpu], np.nan)
        renamed = ((*_RENAMED.get(old, (old, 1)), values) for old, values in page.items())
        page = {new: factor * values for new, factor, values in renamed}
    blank = world.blank[node, gpu].astype(int)
    return {f"DCGM_FI_{name}": np.where(blank, SENTINELS[blank], v) for name, v in page.items()}


def _amd(world: World, own: Signals, node: int, gpu: int) -> Page:
    model = world.models[node]
    page = {
        "gpu_health": 1 - world.unhealthy[node, gpu],
        "gpu_gfx_activity": 100 * own["activity"],
        "gpu_clock": own["clock"],
        "gpu_junction_temperature": own["temperature"] * model.tells_why,
        "gpu_edge_temperature": (own["temperature"] - 15) * (not model.tells_why),
        "gpu_power_usage": own["power"],
        "gpu_ecc_uncorrect_total": world.ecc[node, gpu],
        "gpu_ecc_correct_xgmi_wafl": _total(own["interconnect_errors"]),
    }
    if model.tells_why:
        page |= {
            "gpu_violation_current_accumulated_counter": 1000 * _total(own["power_limit"] > 0),
            "gpu_violation_socket_thermal_residency_accumulated": 1000 * _total(own["thermal"]),
            "gpu_violation_ppt_residency_accumulated": 1000 * _total(own["capped"]),
            "pcie_replay_count": _total(own["pcie_errors"]),
        }
    prefix = "amd_" if model.exporter == "amd_" else ""
    return {prefix + name: values for name, values in page.items()}


def _of_host(world: World, signals: Signals, node: int) -> Iterator[Series]:
    lit = world.host_dark[node] == 0
    target = {"job": "node-exporter", "instance": f"{address(node)}:9100"}
    target |= {"namespace": "monitoring", "pod": f"node-exporter-{node}"}
    yield from _scrapes({"__name__": "up", **target}, node, lit)
    for port, device in enumerate(PORTS):
        if world.has_port(node, port):
            own = {name: values[node, port] for name, values in signals.items()}
            labels = {"device": device} | ({"port": "1"} if port else {})
            for metric, values in (_rdma if port else _ethernet)(own).items():
                named = {"__name__": metric, **target, **({} if "Tcp" in metric else labels)}
                yield from _scrapes(named, node, np.where(lit, values, np.nan))


def _ethernet(own: Signals) -> Page:
    return {
        "node_network_up": own["up"],
        "node_network_speed_bytes": own["speed"],
        "node_network_receive_packets_total": _total(own["packets"]),
        "node_network_transmit_packets_total": _total(own["packets"]),
        "node_network_receive_drop_total": _total(own["lost"]),
        "node_network_carrier_down_changes_total": 1 + _total(own["flaps"]).round(),
        "node_netstat_Tcp_OutSegs": _total(own["packets"]),
        "node_netstat_Tcp_RetransSegs": _total(own["retransmits"]),
    }


def _rdma(own: Signals) -> Page:
    page = {
        "state_id": 1 + 3 * own["up"],
        "rate_bytes_per_second": own["speed"],
        "port_packets_received_total": _total(own["packets"]),
        "port_packets_transmitted_total": _total(own["packets"]),
        "port_errors_received_total": _total(own["lost"]),
        "symbol_error_total": _total(own["errors"]),
        "link_downed_total": _total(own["flaps"]).round(),
        "packet_sequence_errors_total": _total(own["retransmits"]),
    }
    return {f"node_infiniband_{name}": values for name, values in page.items()}

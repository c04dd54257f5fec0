"""From a series' labels to the node and GPU that it speaks of."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

_NODE_LABELS = ("Hostname", "hostname", "node")

# Queries aggregate by these, which drops the workload labels that change with each allocation.
IDENTITY = ",".join((*_NODE_LABELS, "job", "instance", "UUID", "gpu", "gpu_id"))


@dataclass(frozen=True)
class Node:
    """What the cluster says of a machine."""

    addresses: tuple[str, ...] = ()
    gpus: int = 0  # its capacity; 0 if unknown


@dataclass(frozen=True, order=True)
class Origin:
    node: str
    exporter: str
    gpu: str  # its UUID, where the exporter gives one


class Directory:
    """The nodes that exist, given as each one's name and addresses."""

    def __init__(self, addresses: Mapping[str, Iterable[str]]) -> None:
        self._names = set(addresses)
        owners = defaultdict(set)
        for name, own in addresses.items():
            for address in (name, *own):
                owners[address].add(name)
        # An address that two nodes share names neither.
        self._owner = {address: min(names) for address, names in owners.items() if len(names) == 1}

    def origin(self, labels: Mapping[str, str]) -> Origin | None:
        instance = labels.get("instance", "")
        named = (labels[key] for key in _NODE_LABELS if labels.get(key) in self._names)
        host = instance.rpartition(":")[0].strip("[]")
        node = next(named, None) or self._owner.get(instance) or self._owner.get(host)
        if node is None:
            return None
        gpu = labels.get("UUID") or f"GPU {labels.get('gpu_id') or labels.get('gpu', '?')}"
        return Origin(node, f"{labels.get('job', '')}/{instance}", gpu)

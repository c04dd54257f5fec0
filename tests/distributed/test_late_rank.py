"""A collective waits for a rank that is busy, however long the ranks were given to connect."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import torch
import torch.distributed as dist

from trimtab.distributed import collectives, forming, gloo

MESH_SECONDS = 1


def test_the_time_limit_for_connecting_does_not_limit_a_collective(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(gloo, "_MESH_TIMEOUT", timedelta(seconds=MESH_SECONDS))
    store = dist.HashStore()

    def gather(rank):
        with closing(forming.new_group(rank, 2, torch.device("cpu"), forming.NO_TIMEOUT)) as group:
            group.connect(store)
            time.sleep(rank * 1.3 * MESH_SECONDS)
            gathered = collectives.all_gather(group, [rank])
            store.set(f"done {rank}", "")
            store.wait([f"done {1 - rank}"], timedelta(seconds=10))
            return gathered

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, (0, 1))) == [[[0], [1]]] * 2

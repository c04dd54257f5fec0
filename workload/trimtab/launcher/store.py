"""The rendezvous store of one Plan, which the first pod's launcher hosts in a fork."""

from __future__ import annotations

import contextlib
import socket
import time
from datetime import timedelta

from trimtab.pod.ports import reserve
from trimtab.protocol import Plan

_FINISHED = "trimtab/finished"
_POLL_SECONDS = 0.2


def listen(plan: Plan) -> socket.socket:
    """Listen before any worker starts: one that is refused backs off for half a second or more."""
    listener = reserve(plan.store_host, plan.store_port)
    listener.listen(socket.SOMAXCONN)
    return listener


def serve(listener: socket.socket, plan: Plan) -> None:
    """Host the store until every pod has called `leave`."""
    from trimtab.distributed.store import host_on

    store = host_on(listener, plan.store_host)
    while store.add(_FINISHED, 0) < len(plan.pods):
        time.sleep(_POLL_SECONDS)


def leave(plan: Plan) -> None:
    """Wait until the store is gone, so that a wrapper's next torchrun cannot meet its old keys."""
    from torch.distributed import TCPStore

    address = plan.store_host, plan.store_port
    with contextlib.suppress(OSError, RuntimeError), _await_listener(address) as witness:
        TCPStore(*address, timeout=timedelta(seconds=60)).add(_FINISHED, 1)
        witness.recv(1)


def _await_listener(address: tuple[str, int]) -> socket.socket:
    """Connect once the store listens.

    Workers that form no group can be done before the first pod has reached its torchrun.
    """
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(_POLL_SECONDS)

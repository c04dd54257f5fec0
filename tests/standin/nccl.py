"""NCCL itself: a communicator's set-up, its kernels and its abort. `process_group` calls it."""

import collections
import dataclasses
import functools
import itertools
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable

import standin_native as native
import torch

from tests.standin.links import Links, spawn

SETUP_BYTES, CONNECTION_BYTES = 8 << 20, 2 << 20
_STALE = ("hang", "untouched", "missing", "replay", "head", "tail")
_ERRORS = {
    "ncclUnhandledCudaError": (
        "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "Call to CUDA function failed.",
    ),
    "ncclInvalidUsage": (
        "invalid usage (run with NCCL_DEBUG=WARN for details)",
        "This usually reflects invalid usage of NCCL library.",
    ),
    "ncclRemoteError": (
        "remote process exited or there was a network error",
        "A call failed possibly due to a network error or a remote process exiting prematurely.",
    ),
}

_launching = threading.Lock()
_launches = itertools.count()
_torn = set()  # numbers of launches


def error(code, warning):
    """Return the exception that torch makes of one of NCCL's results."""
    if os.environ.get("NCCL_DEBUG", "").upper() in ("WARN", "INFO", "TRACE"):
        print("NCCL WARN", warning, flush=True)
    summary, meaning = _ERRORS[code]
    return torch.distributed.DistBackendError(
        f"NCCL error in: NCCLUtils.cpp:94, {summary}, NCCL version 2.28.9\n"
        f"{code}: {meaning}\nLast error:\n{warning}"
    )


def crash(reason):
    print(f"stand-in NCCL: {reason}", file=sys.stderr, flush=True)
    os.abort()


def check_interface():
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    names = wanted.lstrip("^=").split(",")
    matches = str.__eq__ if "=" in wanted[:2] else str.startswith
    for _, interface in socket.if_nameindex():
        if any(matches(interface, name) for name in names) != wanted.startswith("^"):
            return
    raise error("ncclInvalidUsage", "Bootstrap : no socket interface found")


def tear(after):
    with _launching:
        _torn.add(next(_launches) + 1 + after)


@dataclasses.dataclass
class Exchange:
    """A kernel's work, on flat CPU views of device memory. All collectives take this form."""

    sends: dict[int, torch.Tensor]  # by peer
    receives: dict[int, torch.Tensor]  # by peer; the same tensor for all, in a reduction
    reduce: Callable[[list[torch.Tensor]], torch.Tensor] | None = None

    def write(self, terms):
        values = {
            peer: torch.frombuffer(bytearray(terms[peer]), dtype=output.dtype)
            for peer, output in self.receives.items()
            if output.numel()
        }
        if self.reduce and values:
            self.receives[0].copy_(self.reduce(list(values.values())))
        else:
            for peer, value in values.items():
                self.receives[peer].copy_(value)


@functools.cache
def _kernels():
    """Return the queue of the one thread that runs this process's kernels, in launch order."""
    waiting = queue.SimpleQueue()

    def run():
        try:
            while True:
                waiting.get()()
        except BaseException:
            crash(traceback.format_exc())

    spawn(run)
    return waiting


class Communicator:
    """`ncclComm_t`. `set_up` and `connect` block; in non-blocking mode a thread runs them."""

    def __init__(self, name, rank, size, device):
        self.rank, self.size, self.device = rank, size, device
        self.error = None  # `ncclCommGetAsyncError`
        self.connected = set()
        self._links = Links(name, rank, size)
        self._aborted = False
        self._claimed = 0
        self._counts = collections.Counter()  # exchanges launched, by channel
        self._finished = collections.Counter()  # and those that ended with all their data
        self._running = 0
        self._previous = {}  # what each kind and size of exchange last received

    def set_up(self):
        self._claim(SETUP_BYTES)
        places = self._meet("set-up", range(self.size), (os.getenv("NCCL_HOSTID"), self.device))
        for peer, place in places.items():
            if peer != self.rank and place == places[self.rank]:
                raise error(
                    "ncclInvalidUsage",
                    f"Duplicate GPU detected : rank {self.rank} and rank {peer} "
                    f"both on CUDA device {self.device + 1}000",
                )

    def connect(self, kind, peers):
        self._claim(CONNECTION_BYTES)
        self._meet(kind, peers, None)
        self.connected.add(kind)

    def launch(self, stream, kind, channel, exchanges):
        """Queue a kernel. On one `channel`, every rank must launch the same kinds in one order."""
        with _launching, self._links.changed:
            kernel = native.Kernel(stream, writes=True)
            torn = next(_launches) in _torn
            first = self._counts[channel]
            self._counts[channel] += len(exchanges)
            self._running += 1

            def run():
                kernel.await_turn()
                for number, exchange in enumerate(exchanges, first):
                    self._exchange(kind, (channel, number), exchange, torn)
                kernel.end()
                with self._links.changed:
                    self._running -= 1
                    self._links.changed.notify_all()

            _kernels().put(run)

    def abort(self):
        with self._links.changed:
            self._aborted = True
            self._links.changed.notify_all()
            self._links.changed.wait_for(lambda: not self._running)
            for peer in range(self.size):
                self._links.send(peer, "aborted", self._finished)
        self.destroy()

    def destroy(self):
        native.synchronize(self.device)  # `cudaFree` waits for the whole device
        self._links.close()
        self._previous.clear()
        with self._links.changed:
            native.claim(self.device, -self._claimed)
            self._claimed = 0

    def _claim(self, num_bytes):
        with self._links.changed:
            if self._aborted:
                return
            if not native.claim(self.device, num_bytes):
                raise error("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'")
            self._claimed += num_bytes

    def _meet(self, key, peers, message):
        """Send `message` to `peers`, and return theirs, or nothing after an abort."""
        links = self._links
        with links.changed:
            for peer in peers:
                links.send(peer, key, message)
            while not self._aborted:
                late = {peer for peer in peers if (peer, key) not in links.inbox}
                if not late and not any(links.unsent[peer] for peer in {*peers} - links.gone):
                    return {peer: links.inbox.pop((peer, key)) for peer in peers}
                if lost := self._lost(late):
                    raise lost
                links.changed.wait()
        return {}

    def _lost(self, awaited):
        if awaited & self._links.gone and os.environ.get("STANDIN_TRANSPORT") == "sockets":
            return error("ncclRemoteError", "socketProgress: Connection closed by remote peer")
        return None

    def _exchange(self, kind, key, exchange, torn):
        links = self._links
        peers = {*exchange.sends, *exchange.receives}
        for peer in peers:
            data = _bytes(exchange.sends[peer]) if peer in exchange.sends else b""
            links.send(peer, key, (kind, data, peer == self.rank or not (torn or self._aborted)))
        with links.changed:
            while True:
                got = {peer: links.inbox[peer, key] for peer in peers if (peer, key) in links.inbox}
                late = peers - {peer for peer, (_, _, whole) in got.items() if whole}
                complete = not (late or torn or any(links.unsent[peer] for peer in peers))
                if complete or self._aborted or ((late or torn) and self._released(key)):
                    break
                self.error = self.error or self._lost(late)
                links.changed.wait()
            for peer in got:
                del links.inbox[peer, key]
            self._finished[key[0]] += complete and not self._aborted
        sizes = {peer: output.nbytes for peer, output in exchange.receives.items()}
        for peer, (their_kind, data, _) in got.items():
            if (their_kind, len(data)) != (kind, sizes.get(peer, 0)):
                crash(
                    f"rank {self.rank} expects {sizes.get(peer, 0)} bytes of {kind}, and rank "
                    f"{peer} sent {len(data)} of {their_kind}. NCCL would hang or corrupt memory"
                )
        self._deliver(exchange, (kind, *sizes.items()), got, late)

    def _released(self, key):
        """Return whether a peer's abort ends this exchange: it does if the peer left it undone."""
        channel, number = key
        aborts = [self._links.inbox.get((peer, "aborted")) for peer in range(self.size)]
        return _stale() != "hang" and any(f is not None and f[channel] <= number for f in aborts)

    def _deliver(self, exchange, shape, got, late):
        terms = {peer: data for peer, (_, data, _) in got.items()}
        if not late:
            self._previous[shape] = terms
        elif _stale() == "untouched":
            return
        elif _stale() == "replay" and shape in self._previous:
            replaced = exchange.receives if exchange.reduce else late
            terms |= {peer: self._previous[shape][peer] for peer in replaced}
        else:
            for peer in late & exchange.receives.keys():
                terms[peer] = _damaged(terms.get(peer), exchange.receives[peer])
        exchange.write(terms)


def _stale():
    if (outcome := os.environ.get("STANDIN_PEER_ABORT", "hang")) not in _STALE:
        crash(f"STANDIN_PEER_ABORT is {outcome!r}, and must be one of {_STALE}")
    return outcome


def _damaged(data, output):
    """Return zeros, but for the half of a torn term that arrived."""
    half = output.numel() // 2 * output.itemsize
    if data and _stale() == "head":
        return data[:half].ljust(output.nbytes, b"\0")
    if data and _stale() == "tail":
        return data[half:].rjust(output.nbytes, b"\0")
    return bytes(output.nbytes)


def _bytes(tensor):
    return tensor.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""

"""Agents' snapshot services in this process, on real sockets, and the workers' ends of them."""

import os
from unittest import mock

import torch

from trimtab.agent.snapshots.service import SnapshotService
from trimtab.pod import ipc
from trimtab.pod.snapshot_link import Holder, Link, Part
from trimtab.protocol import Knobs, Plan, Report
from trimtab.protocol.snapshots import SnapshotKnobs
from trimtab.snapshots import choosing, index
from trimtab.snapshots.reading import Snapshot
from trimtab.snapshots.writing import PartWriter
from trimtab.state.capture import Slice

KEY, SERIES = "the job's key", "series"


def plan(key=KEY, **knobs):
    return Plan(1, key=key, knobs=Knobs(snapshots=SnapshotKnobs(**{"enabled": True} | knobs)))


class Pod:
    """One with a single rank."""

    def __init__(self, folder, rank, key=KEY):
        self.rank, self.service = rank, SnapshotService(f"pod-{rank}", "127.0.0.1")
        with mock.patch.dict(os.environ, {ipc.SOCKET_VARIABLE: str(folder / f"agent-{rank}")}):
            self.service.follow(plan(key))
            self.service.start()
            self.link = Link.to_own_agent()
        self.holder = Holder(*self.link.ask("begin", plan=1, rank=rank)[1])
        self.store, self.writer = self.service._store, None

    @property
    def report(self):
        return self.service.amend(Report())

    def mirror_to(self, other, device="cpu"):
        self.writer = PartWriter(self.link, other and other.holder, torch.device(device))

    def start(self, step, rows, world=2, keep=None, expected_bytes=0):
        """Begin to write this rank's rows of one tensor, `weight`, which has as many on each."""
        shape = world * len(rows), *rows.shape[1:]
        boxes = [("weight", Slice(rows, shape, (self.rank * len(rows), 0)))]
        named = {f"stream/{self.rank}": b"at %d" % step} | ({} if self.rank else {"": b"skeleton"})
        layout = index.Layout(boxes, named)
        part = Part(1, 1, step, SERIES, step, world, self.rank, layout.size, layout.index_at)
        kept = (1, 1, step - 1 if keep is None else keep)
        request = {"keep": kept, "expected_bytes": expected_bytes}
        self.writer.write(part, layout, boxes, named, {"weight"}, request)

    def write(self, *arguments, **options):
        """Return whether the part was sealed."""
        self.start(*arguments, **options)
        self.writer.wait()
        return not self.writer.failed


def newest(pods, rank=0, key=KEY):
    copies = choosing.newest_whole({pod.holder: pod.store.parts() for pod in pods}, SERIES)
    return Snapshot(copies, rank, pods[0].holder, key) if copies else None


def read(snapshot, like, first_row=0):
    """Return as many rows of `weight` as `like` has."""
    target = torch.full_like(like, -1, device="cpu")
    snapshot.read_into({"weight": Slice(target, (), (first_row, 0))})
    return target

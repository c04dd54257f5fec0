"""A simulated Managed job whose pods hold snapshots, and whose workers resume from what is left."""

from dataclasses import replace

from tests.policy.world import World
from trimtab.protocol import Milestone, Resume, Saves
from trimtab.protocol.capabilities import Level
from trimtab.protocol.snapshots import SnapshotReport

GIB = 2**30


class Snapshotting(World):
    """`fits` says on how many pods the script can run. `on_disk` is its checkpoint's step."""

    def __init__(self, fits=lambda size: True, on_disk=None, **spec):
        super().__init__(**({"nodes": 4} | spec))
        self.fits, self.on_disk, self.lacking = fits, on_disk, {}
        self.held_parts = {}  # by pod: the step, the size of its Plan, and the ranks' parts
        self.steps, self.started, self.starts, self.resumed = 0, 0, [], {}

    def train(self, steps=1):
        """Let the job recover if it can, and take a step in each of so many seconds."""
        for _ in range(steps):
            self.now += 1
            if self.settle().members and self.fits(len(self.members)):
                self._take_step()
            elif self.members:
                self.crash(0, summary=f"RuntimeError: no mesh of {len(self.members)} ranks")
            self.settle()
        return self

    def lose(self, *ranks):
        for pod in [self.members[rank] for rank in ranks]:
            self.nodes[self.node_of(pod)] = replace(self.nodes[self.node_of(pod)], cordoned=True)
            del self.pods[pod]

    def _take_step(self):
        members = self.members
        if self.started != self.plan.number:
            self._resume()
        self.steps += 1
        mirrored, takes = len(members) > 1, self.plan.knobs.snapshots.enabled and not self.lacking
        for rank, pod in enumerate(members):
            parts = {rank, (rank - 1) % len(members)} if takes else set()
            self.held_parts[pod] = self.steps, len(members), parts
            held = SnapshotReport(4 * GIB * takes, self.lacking.get(rank, 0), "", mirrored, 1)
            self.report(
                pod,
                level=Level.MANAGED,
                step=self.steps,
                milestone=Milestone.STEP,
                snapshots=replace(held, **self.resumed.get(pod, {})),
                snapshot_step=self.steps if takes else None,
                saves=self.saves if rank == 0 else None,
            )

    def _resume(self):
        self.started, self.resumed = self.plan.number, {}
        held = [self.held_parts.get(pod) for pod in self.members]
        newest = [each for each in held if each and each[0] == self.steps]
        whole = newest and len(set().union(*(parts for *_, parts in newest))) == newest[0][1]
        self.saves = None if self.on_disk is None else Saves(self.on_disk, "/disk")
        if whole:
            resumed = {"resumed_step": self.steps, "new_pods": held.count(None)}
            self.resumed = dict.fromkeys(self.members, resumed)
        elif self.steps and self.saves:
            self.saves = replace(self.saves, resumes=(Resume(self.started, self.on_disk, "/disk"),))
        self.steps = self.steps if whole else self.on_disk or 0
        self.starts.append((len(self.members), "memory" if whole else self.steps))

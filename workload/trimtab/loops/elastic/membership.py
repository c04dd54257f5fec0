"""A worker's way through its job's groups: join, sync the state, lose the group, stand by, exit.

This is the one place where an Elastic worker changes groups. `ElasticManager` calls it between
steps, and whoever catches `Interrupted` calls `lose_group`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

from trimtab.checkpoint.markers import new_nonce
from trimtab.data.streams.provider import Streams
from trimtab.distributed import collectives
from trimtab.distributed.communicator import Communicator, Interrupted
from trimtab.errors import Fatal
from trimtab.loops.elastic import state_sync, streams
from trimtab.loops.elastic.rendezvous import Rendezvous, launch_rank
from trimtab.loops.elastic.replica import Replica
from trimtab.loops.elastic.saving import ElasticSaver
from trimtab.loops.elastic.settings import ElasticSettings
from trimtab.loops.elastic.shares import Shares
from trimtab.loops.elastic.state_sync import StateSync
from trimtab.parallel.tensor import reshard
from trimtab.parallel.tensor.reshard import OnDemandGather
from trimtab.parallel.tensor.sharding import Sharding
from trimtab.profiling.flops import FlopCounter
from trimtab.profiling.profiler import Profiler
from trimtab.profiling.timers import StepActivity
from trimtab.protocol import BrokenGroup, Stage
from trimtab.runtime.step_boundary import SIGTERM_EXIT_CODE
from trimtab.worker import runner
from trimtab.worker.watchdog import WatchdogPhase

log = logging.getLogger(__name__)

_GOODBYE_SECONDS = 2.0  # for peers to read the last collective of a script that has ended


class GroupMember:
    """One run of a worker's script, as a member of whichever group the operator plans."""

    def __init__(
        self, rendezvous: Rendezvous, replica: Replica, tunables: ElasticSettings, data_digest: int
    ) -> None:
        """`data_digest` covers what decides the samples of a step. All workers need the same."""
        self.rendezvous, self.session, self.replica = rendezvous, rendezvous.session, replica
        self.tunables, self.saver = tunables, ElasticSaver(rendezvous, replica)
        self._data_digest, self._run = data_digest, rendezvous.run
        # Where this worker's script is, which a state sync tells the others:
        self.total: int | None = None  # the steps at which its loop ends
        self.dry_at: int | None = None  # or those after which a stream has ended
        self.witnessed = -1  # the steps up to the last commit that it saw
        self.calls = 0  # that need other workers' shards, since that commit
        self.stopped = False  # before a restart, it broke out of its loop at this step
        self.skipped_run = False  # the group has gone on to a later run
        self.script_ended = False
        self._joined = False  # `join()` has returned
        # What the last state sync found:
        self.sync = state_sync.StateSync()
        self.shares = Shares(tunables, [], 0)
        self._synced_group: Communicator | None = None
        self._active = False  # this worker has not stood by since
        self.last_step_group: Communicator | None = None  # in which a step was last offered
        weights = sum(n // p.element_size() for p, n in replica.sharding.whole_bytes().items())
        flops, meter = FlopCounter(replica.model, weights), tunables.loader.meter
        self.profiler = Profiler(self.session, replica.device, flops, meter, tunables.profile)
        tunables.largest_share = lambda: self.shares.largest
        replica.sharding.lockstep.waiting = self._waiting_for_replica

    @property
    def group(self) -> Communicator:
        """The current group, for callers that know there is one."""
        assert self.rendezvous.group, "a step is offered only in a group"
        return self.rendezvous.group

    @property
    def stepping_group(self) -> Communicator | None:
        """The group, if all its scripts have reached the loop, and so make the same calls."""
        return self.last_step_group if self.last_step_group is self.rendezvous.group else None

    @property
    def needs_sync(self) -> bool:
        """Whether a sharded model's workers will sync their state again when they next meet."""
        return bool(self.replica.sharding.parts) and not self.sync.aligned

    def is_last(self, steps: int) -> bool:
        """Return whether the script's loop is over once so many steps are committed."""
        return any(steps >= end for end in (self.total, self.dry_at) if end is not None)

    def join(self) -> None:
        """Enter this run's first group."""
        if self.rendezvous.elastic:
            self.session.update_report(**self.replica.sharding.describe_device())
        else:
            self.session.wait_for_first_plan()
        self.regroup()
        self._joined = True

    def begin_loop(self, total: int) -> None:
        """Record that the script begins a loop, which ends after `total` steps."""
        if self._run != self.rendezvous.run:
            raise Fatal("in a job, a run cannot train on once the script has called join() again")
        self.saver.begin_loop(total, launch_rank())
        self.profiler.withdraw()

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Return each rank's `data`. Every rank calls it, and the wait counts as no hang."""
        with self.session.watchdog.during(waiting=True):
            return collectives.all_gather_bytes(self.group, data)

    def lose_group(self, cause: Interrupted, deliberate: bool = False) -> None:
        """Leave a group that has broken. Outside a job, raise: the launcher restarts everyone.

        `deliberate` says that this worker broke it, to redo a step with less memory.
        """
        plan = self.rendezvous.plan.number
        log.info("The group of plan %d broke: %s", plan, cause)
        self.session.report_broken_group(BrokenGroup(plan, str(cause), deliberate))
        self.rendezvous.leave()
        self.saver.abandon()
        if not self.rendezvous.elastic:
            raise RuntimeError(f"the connection to another worker broke: {cause}") from cause
        self.session.watchdog.enter(WatchdogPhase.BROKEN, waiting=True)

    def regroup(self, call: int = 0) -> OnDemandGather | None:
        """Return once this worker is in a whole group, with its state. A spare waits in here.

        Every rank of that group calls it. `call` identifies the script's call that needs other
        workers' shards, if it is in one. If the rest of its replica is not in the same call, the
        result lets it fetch the shards from the whole group.
        """
        if self._active and not (self.rendezvous.group or self.rendezvous.has_new_plan):
            # An evaluation since the group broke has hidden that this worker waits for a Plan.
            self.session.watchdog.enter(WatchdogPhase.BROKEN, waiting=True)
        while True:
            try:
                if group := self.rendezvous.find_group():
                    borrowers = self._sync_state(group, call)
                    if self.skipped_run:
                        return None
                    if self.sync.latecomers:  # wait for them, in another sync
                        continue
                    if group.rank in borrowers:
                        return OnDemandGather(group, self.replica.sharding)
                    if borrowers:
                        OnDemandGather(group, self.replica.sharding).serve()
            except Interrupted as cause:
                self.lose_group(cause)
                continue
            if self.script_ended or (group and not self.rendezvous.in_transit):
                return None
            if group:
                self.wait_for_plan()
            else:
                self._stand_by()

    def wait_for_plan(self) -> None:
        """Wait in a group that does not train. If it is paused, the sync has begun a save."""
        log.info("Paused at step %d, until there is a new plan", self.replica.state.step)
        self.session.watchdog.enter(WatchdogPhase.IDLE)
        while not self.rendezvous.has_new_plan:
            if self.session.terminated and self.replica.checkpoints:
                self.exit()
            self.session.wait_for_next_plan()
        if self.rendezvous.halted:
            self.exit()
        self.rendezvous.leave()

    def finish_run(self) -> None:
        """Before the script's next run, see this one saved: a new worker will need its result."""
        while self.saver.has_unsaved_steps:
            if self.rendezvous.offered_slot():
                self.rendezvous.leave()
                self.regroup()
                self.saver.end_loop()
            else:
                self._stand_by()
        self.last_step_group = None

    def linger(self) -> None:
        """Stay after the script's end, in case the leader dies before it has saved the result."""
        rendezvous, session = self.rendezvous, self.session
        with contextlib.suppress(Interrupted):
            if not self.needs_sync:  # or no peer would answer, and a GPU would wait for ever
                self.replica.sharding.lockstep.announce_exit()
        if self.replica.checkpoints:
            self.replica.checkpoints.require_reachable_start()
        ended_at = time.monotonic()
        while not (rendezvous.released or rendezvous.told_to_stop):
            if rendezvous.offered_slot():
                rendezvous.leave()
                self.regroup()
            elif rendezvous.group and self.needs_sync and not rendezvous.in_transit:
                self.regroup()
            elif self.saver.busy:
                session.wait_for_next_plan()
            elif session.worker.stage is Stage.DONE:
                if time.monotonic() - ended_at > _GOODBYE_SECONDS and not self.needs_sync:
                    rendezvous.leave()  # or a peer that began another loop would wait for this one
                session.wait_for_next_plan()
            else:
                self.saver.end_loop()
                if self.saver.has_unsaved_steps and session.worker.leader:
                    session.wait_for_next_plan()  # the job cannot end before its leader is done
                    continue
                session.watchdog.enter(WatchdogPhase.IDLE)
                session.update_report(stage=Stage.DONE)
                ended_at = time.monotonic()
        rendezvous.leave()

    def exit(self, code: int = SIGTERM_EXIT_CODE) -> NoReturn:
        """Wait for the save in flight, and end the process."""
        log.info("Exiting with code %d at step %d", code, self.replica.state.step)
        self.session.watchdog.enter(WatchdogPhase.SAVE)
        with self.profiler.during(StepActivity.CHECKPOINT):
            self.saver.finish()
        self.session.update_report()  # with what was saved
        self.rendezvous.leave()
        runner.after_script(None)
        sys.exit(code)

    def _sync_state(self, group: Communicator, call: int) -> list[int]:
        """Give the group one state, and this worker its share. Return the ranks that borrow."""
        replica, rendezvous, sharding = self.replica, self.rendezvous, self.replica.sharding
        plan, replicas, state = rendezvous.plan.number, rendezvous.replicas, replica.state
        if group is not self._synced_group:
            log.info("Joined the group of plan %d as rank %d of %d", plan, group.rank, group.size)
        if not state.cursor.replicas:  # unless a checkpoint or a peer knows better
            full = math.ceil(rendezvous.full_size / sharding.degree)
            state.cursor = dataclasses.replace(state.cursor, replicas=full)
        if state.step in (self.total, self.dry_at):
            self.saver.ending = "total"
        own = self._own_state(group, call)
        self.profiler.withdraw()
        self.session.watchdog.enter(WatchdogPhase.RESTORE, waiting=True)
        if sharding.parts:
            replica.gradients.release()
        first_replica = next(iter(replicas), ())
        sync = state_sync.synchronize(group, own, replica, first_replica, plan)
        if sync.latecomers:
            self.sync = sync
            if own.can_skip_run and own.run in (each.run for each in sync.latecomers):
                self._skip_run()
            return []
        log.info("Synchronized the state at step %d, from ranks %s", state.step, sync.holders)
        borrowers = reshard_for_plan(rendezvous, sync, sharding) if sharding.parts else []
        self.sync, self._synced_group, self._active = sync, group, True
        self.saver.reports = group.rank == 0
        degrees = sharding.effective_degrees([len(ranks) for ranks in replicas])
        index = next((i for i, ranks in enumerate(replicas) if group.rank in ranks), 0)
        self.shares = Shares(self.tunables, degrees, index)
        self.tunables.adopt(sync.proposal)
        self.profiler.stopwatch.reset(sum(p.numel() for part in sharding.parts for p in part.specs))
        self.profiler.tensor_parallel_degree = len(sharding.lockstep.ranks) or 1
        self.session.step = state.step
        self.session.update_report(stage=Stage.MEMBER, group=plan, leader=sync.leader == group.rank)
        if not self._joined:
            self.stopped = any(each.stopped for each in sync.entries)
        self.saver.save_after_sync(sync)
        if replica.streams:
            self._open_streams(replica.streams)
        return borrowers

    def _open_streams(self, own: Streams) -> None:
        """Share out the streams, if the group may take a step. Every rank calls it."""
        rendezvous, step = self.rendezvous, self.replica.state.step
        if self.sync.ended or rendezvous.paused or rendezvous.in_transit:
            return
        self.dry_at = None if streams.take_over(own, rendezvous, self.shares) else step
        self.session.watchdog.enter(WatchdogPhase.RESTORE, waiting=True)

    def _own_state(self, group: Communicator, call: int) -> state_sync.WorkerState:
        return state_sync.WorkerState(
            data=self._data_digest,
            newcomer=not self._joined,
            leader=self.session.worker.leader,
            done=self.script_ended,
            witnessed=self.witnessed,
            wants_save=self.rendezvous.paused and group is not self._synced_group,
            nonce=new_nonce(),
            stood_by=not self._active,
            call=call,
            run=self._run,
            can_skip_run=bool(self.replica.checkpoints) or self.script_ended,
            ending=state_sync.ENDINGS.index(self.saver.pending_ending),
            stopped=self.stopped,
            proposal=self.tunables.propose(self.session.knobs if group.rank == 0 else None),
        )

    def _skip_run(self) -> None:
        """The others have ended this run. Its script goes on from their result, with no step."""
        replica, checkpoints = self.replica, None if self.script_ended else self.replica.checkpoints
        self.session.watchdog.enter(WatchdogPhase.RESTORE)
        if checkpoints and (folder := checkpoints.newest(replica.state.cursor, finished=True)):
            with replica.changing(self.rendezvous.plan.number):
                checkpoints.load(folder, replica.state)
        self.skipped_run, self.last_step_group = True, None
        self.saver.saved_step = replica.state.step

    def _stand_by(self) -> None:
        """Wait a moment, with no group. A worker that is not needed never returns to its script."""
        rendezvous, session = self.rendezvous, self.session
        if rendezvous.released:
            self.exit(0)
        if rendezvous.halted:
            if self._active:
                self.saver.save_alone(claim=self.sync.entries[0].nonce)
            self.exit()
        if rendezvous.has_new_plan and not rendezvous.offered_slot():
            self._active = self.saver.reports = False
            session.watchdog.enter(WatchdogPhase.IDLE)
            if session.worker.stage is not Stage.STANDBY:
                log.info("Standing by, since plan %d leaves this worker out", session.plan.number)
                session.update_report(stage=Stage.STANDBY, leader=False)
        if session.terminated and session.worker.stage is Stage.STANDBY:
            self.exit()
        session.wait_for_next_plan()

    @contextlib.contextmanager
    def _waiting_for_replica(self) -> Iterator[None]:
        watchdog = self.session.watchdog
        with self.profiler.during(StepActivity.COMMUNICATION), watchdog.during(waiting=True):
            yield


def reshard_for_plan(rendezvous: Rendezvous, sync: StateSync, sharding: Sharding) -> list[int]:
    """Reshard, form the replicas, and return the ranks that must borrow. Every rank calls it.

    A script's call that needs other workers' shards may find those workers dead, new, or elsewhere
    in their script. It is then announced in a state sync. A replica whose workers are all in one
    call carries it out as usual. Any other caller borrows the shards from the whole group.
    """
    group, replicas = rendezvous.group, rendezvous.replicas
    assert group
    log.info("Resharding the model for replicas of ranks %s", replicas)
    for part, table in zip(sharding.parts, sync.tables, strict=False):
        reshard.reshard(group, part, table, replicas)
    calls = [each.call for each in sync.entries]
    formed: list[tuple[int, ...]] = []
    borrowers: list[int] = []
    for ranks in () if rendezvous.in_transit else replicas:
        if sync.aligned or (calls[ranks[0]] and len({calls[rank] for rank in ranks}) == 1):
            formed.append(ranks)
        else:
            borrowers += [rank for rank in ranks if calls[rank]]
    own = next((ranks for ranks in formed if group.rank in ranks), (group.rank,))
    sharding.lockstep.group, sharding.lockstep.ranks = rendezvous.form_replica(own), own
    return borrowers

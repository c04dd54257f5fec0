"""Where batches come from: this process or workers, in any number that changes no batch.

Workers are copies of the dataset as it was when the loader was made. A script that asked for none
is owed what its own, living dataset gives. So workers stand in for it only while that is unchanged
and they agree with it, and at the first doubt the script's own setting returns for good.
"""

import logging
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

from trimtab.data.compare import same
from trimtab.data.descriptors import can_separate
from trimtab.data.fetch import Fetcher, generators_preserved
from trimtab.data.meter import Cost, Costs, count_bytes
from trimtab.data.pool import Pool
from trimtab.data.room import Room, anonymous_bytes, private_bytes
from trimtab.data.snapshot import Snapshot
from trimtab.data.worker import Unfit

log = logging.getLogger(__name__)

_FIRST_CHECKS = 2  # micro-batches that are read both ways before workers are trusted
_CHECKING_PART = 0.002  # of the time, for reading one both ways now and then
_LEAST_SECONDS_BETWEEN_CHECKS = 30.0


class Supply:
    def __init__(self, fetch: Fetcher, own: int, tunable: bool) -> None:
        self.own = own  # the script's number of workers
        self.costs = Costs()
        self.pool = Pool(fetch, own, self.costs) if own else None
        self._fetch = fetch
        self._snapshot: Snapshot | None = None  # None if the number of workers is fixed
        self._unread = True  # in this process
        self._checks_owed, self._next_check = _FIRST_CHECKS, 0.0
        if tunable:
            try:
                self._prepare()
            except Unfit as reason:
                self._give_up(reason)

    @property
    def tunable(self) -> bool:
        return self._snapshot is not None

    @property
    def workers(self) -> int:
        return 0 if self.pool is None else len(self.pool)

    def resize(self, workers: int) -> None:
        if self.pool is not None and self.tunable:
            try:
                self.pool.resize(workers)
            except OSError as error:
                self._give_up(Unfit(f"a worker could not be made: {error}"))

    def get(self, span: range, upcoming: Iterable[range]) -> Any:
        """The batch for `span`. Workers go on to the first few of `upcoming`."""
        try:
            if bool(self.workers) != bool(self.own):
                self._require_unchanged()
            if self.pool:
                self.pool.want(chain([span], upcoming))
                if not self._check_is_due():
                    return self.pool.take()
        except Unfit as reason:
            self._give_up(reason)
            if self.pool:
                # No later span is asked for, since `upcoming` is spent. The next call catches up.
                self.pool.want([span])
                return self.pool.take()
        began = time.monotonic()
        batch = self._read(span)
        if self.pool and not self.own:
            self._check(self.pool, batch, began)
        return batch

    def peek(self, span: range) -> Any:
        """The batch that `get` is likely to give for an upcoming span, if it is here; or None."""
        try:
            return self.pool.peek(span) if self.pool else None
        except Unfit as reason:
            self._give_up(reason)
            return None

    def make_way(self, free_bytes: int) -> None:
        """The nursery keeps each page that the trainer rewrites. The job's needs come first."""
        if self.pool is not None and not self.own:
            held = private_bytes(self.pool.nursery_pid)
            if free_bytes < held:
                self._give_up(Unfit("the pod is nearly out of memory"))

    def close(self) -> None:
        if self.pool is not None:
            self.pool.close()
        self.pool = self._snapshot = None

    def _prepare(self) -> None:
        if not can_separate():
            raise Unfit("this system has no /proc")
        if self.pool is None:
            if Room.measure().memory < 2 * anonymous_bytes():
                raise Unfit("the pod has too little memory free for a copy of this process")
            try:
                self.pool = Pool(self._fetch, 0, self.costs)
            except (OSError, AssertionError) as error:  # The second is a daemon process's.
                raise Unfit(f"this process cannot fork: {error}") from error
        self._snapshot = Snapshot(dataset=self._fetch.dataset, collate_fn=self._fetch.collate_fn)

    def _read(self, span: range) -> Any:
        """In this process."""
        # Only a first read may fill things in: if the script did, the workers' copies lack them.
        settling = self._unread and self._snapshot is not None and not self._snapshot.change()
        self._unread = False
        began, cpu = time.perf_counter(), time.thread_time()
        with generators_preserved():
            batch = self._fetch(span)
        seconds, cpu = time.perf_counter() - began, time.thread_time() - cpu
        self.costs.add(
            Cost(len(span), seconds, cpu, count_bytes(batch), self._fetch.collates_randomly)
        )
        if settling and self._snapshot:
            self._snapshot.settle()
        return batch

    def _require_unchanged(self) -> None:
        if self._snapshot and (change := self._snapshot.change()):
            raise Unfit(f"{change} has changed")

    def _check_is_due(self) -> bool:
        return not self.own and (self._checks_owed > 0 or time.monotonic() >= self._next_check)

    def _check(self, pool: Pool, batch: Any, began: float) -> None:
        """Compare the batch that this process read, and will use, with a worker's."""
        try:
            self._require_unchanged()
            if not _agree(batch, pool.take()):
                late = "" if self._checks_owed else ", as some that were trained on may have been"
                raise Unfit(f"a worker's batch was different from the training process's{late}")
        except Unfit as reason:
            self._give_up(reason)
        now = time.monotonic()
        self._checks_owed = max(0, self._checks_owed - 1)
        self._next_check = now + max(_LEAST_SECONDS_BETWEEN_CHECKS, (now - began) / _CHECKING_PART)

    def _give_up(self, reason: Unfit) -> None:
        line = " ".join(str(reason).split())
        log.warning("the loader keeps the script's num_workers=%d from now on: %s", self.own, line)
        self._snapshot = None
        if self.pool is not None and self.own:
            self.pool.resize(self.own)
        else:
            self.close()


def _agree(ours: Any, theirs: Any) -> bool:
    try:
        return same(ours, theirs)
    except Exception as error:  # from the script's own classes
        raise Unfit(f"its batches cannot be compared: {error}") from error

"""Observe, decide, record, act: one task for each job, so that none can hold up another."""

import asyncio
import contextlib
import dataclasses
import logging
import time

from trimtab_operator.control.clock import AwakeClock
from trimtab_operator.control.edge import Edge, EdgeError
from trimtab_operator.control.endpoint import Endpoint
from trimtab_operator.policy.decide import decide
from trimtab_operator.policy.plans import current_plan
from trimtab_operator.policy.snapshot import Snapshot

log = logging.getLogger(__name__)

# Events only make a pass come sooner. Deadlines and silence have no event.
_PASS_SECONDS, _FINISHED_PASS_SECONDS = 1.0, 5.0
_SLOW_PASS_FACTOR = 3  # a job that is costly to decide gets no more than a quarter of the time


class Controller:
    def __init__(self, edge: Edge) -> None:
        self._edge = edge
        self._clock = AwakeClock()
        self._alarms: dict[str, asyncio.Event] = {}
        self._missing_agents: set[str] = set()
        self._tasks = {asyncio.create_task(self._clock.run())}
        self.endpoint = Endpoint(edge.identify, self.wake, self._clock)

    def wake(self, job: str) -> None:
        """Ask for a pass over this job, which need not be known yet."""
        if job not in self._alarms:
            self._alarms[job] = asyncio.Event()
            task = asyncio.create_task(self._drive(job))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._alarms[job].set()

    def observe(self, job: str) -> Snapshot | None:
        """The edge's snapshot, with the agents. None once the job is gone."""
        if not (snapshot := self._edge.observe(job)):
            return None
        return dataclasses.replace(snapshot, agents=self.endpoint.agents(job, snapshot.pods))

    def misses_an_agent(self) -> bool:
        """Whether some pod has a node, and an agent that is overdue or has yet to start."""
        return bool(self._missing_agents)

    async def close(self) -> None:
        self.endpoint.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _drive(self, job: str) -> None:
        alarm = self._alarms[job]
        while snapshot := self.observe(job):
            alarm.clear()
            name = f"{snapshot.job.metadata.namespace}/{snapshot.job.metadata.name}"
            try:
                await self._pass(snapshot)
            except EdgeError as error:
                log.warning("%s: %s", name, error)
            except Exception:  # a bug that one job brings out must not end the others
                log.exception("%s: the pass failed", name)
            finished = snapshot.job.status.phase.finished
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FINISHED_PASS_SECONDS if finished else _PASS_SECONDS):
                    await alarm.wait()
        del self._alarms[job]
        self._missing_agents.discard(job)
        self.endpoint.forget(job)

    async def _pass(self, snapshot: Snapshot) -> None:
        job, began = snapshot.job, time.process_time()
        self._note_missing_agents(snapshot)
        outcome = decide(snapshot, time.time())
        cost = time.process_time() - began
        if outcome.status != job.status:
            await self._edge.record(job, outcome.status)
        self.endpoint.publish(job.metadata.uid, current_plan(job.spec, outcome.status))
        self.endpoint.assign(job.metadata.uid, outcome.assignments)
        acts = (self._edge.act(job, action) for action in outcome.actions)
        for result in await asyncio.gather(*acts, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        await asyncio.sleep(cost * _SLOW_PASS_FACTOR)

    def _note_missing_agents(self, snapshot: Snapshot) -> None:
        expected = (pod.name for pod in snapshot.pods.values() if pod.node and not pod.exited)
        if all(snapshot.agents[pod].heard for pod in expected):
            self._missing_agents.discard(snapshot.job.metadata.uid)
        else:
            self._missing_agents.add(snapshot.job.metadata.uid)

"""Place a scenario's faults in a worker, by wrapping the private functions that they strike in."""

import dataclasses
import functools
import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.loops.elastic.scenario import ANYONE, LEADER, journal, note
from trimtab import devices
from trimtab.checkpoint import writing
from trimtab.checkpoint.checkpointer import Checkpointer
from trimtab.checkpoint.folder import MANIFEST, Folder
from trimtab.distributed.communicator import Interrupted
from trimtab.distributed.gloo import GlooCommunicator
from trimtab.distributed.nccl import NcclCommunicator
from trimtab.loops.elastic import transfer, vote
from trimtab.loops.elastic.membership import GroupMember
from trimtab.loops.elastic.step import Step
from trimtab.parallel.data import gradients
from trimtab.parallel.tensor import reshard
from trimtab.protocol.tuning import Settings
from trimtab.worker.session import Session

EVALUATION_SECONDS = 4.5
_BALLAST_BYTES = 64 << 20  # for each sample
_member = None
_short_of_memory = False


def install(faults):
    """Returns the function that a script calls at points of its own."""
    writing.PART_TIMEOUT_SECONDS = math.inf  # no recovery may depend on it

    def reach(point):
        for number, fault in enumerate(faults):
            if fault.point == point and _is_due(number, fault) and _claim(number):
                note("fault", number=number, step=steps_done())
                if point == "tally":  # the others have read the vote, and this rank has not
                    _until(lambda: _count_commits(steps_done()))
                elif point == "evaluate":
                    _until(lambda: _count_commits(steps_done() - 1) == _member.group.size)
                _ACTIONS[fault.action]()

    mark_points(reach)
    return reach


def mark_points(reach):
    """Have `reach` called with the name of each point inside Trimtab, as a worker passes it."""
    gradients._FIRST_BUCKET_BYTES = gradients._BUCKET_BYTES = 300
    transfer._CHUNK_BYTES = 1024

    def in_copy(group, donors_of, chunks):
        if group.rank in donors_of:
            reach("receive")
        elif any(group.rank in donors for donors in donors_of.values()):
            reach("donate")

    def before_copy(group, donors_of, chunks):
        if any(group.rank in donors for donors in donors_of.values()):
            reach("send")

    def in_step(point):
        return lambda _, ballot, *__: (
            ballot.evaluating or ballot.early or ballot.leaving or reach(point)
        )

    _wrap(GroupMember, "__init__", before=_remember)
    _wrap(GroupMember, "_stand_by", before=functools.cache(lambda _: note("standby")))
    _wrap(gradients.GradientReducer, "_send_next", after=lambda g: g._next == 2 and reach("reduce"))
    _wrap(vote, "cast", before=in_step("vote"), after=in_step("tally"))
    _wrap(GlooCommunicator, "_connect", before=lambda *_: reach("form"))
    _wrap(dist.ProcessGroupGloo, "_Options", before=lambda: reach("mesh"))
    _wrap(NcclCommunicator, "_connect", before=lambda *_: reach("form"))
    if hasattr(dist, "ProcessGroupNCCL"):  # the peers are on their way into NCCL's set-up
        _wrap(dist.ProcessGroupNCCL, "Options", before=lambda: reach("mesh"))
    _wrap(NcclCommunicator, "_connect_peers", before=lambda _: reach("connect"))
    _wrap(transfer, "_deliver", before=before_copy, after=in_copy)
    _wrap(reshard, "_trade", after=lambda *_: reach("trade"))  # received, and not yet kept
    _wrap(reshard, "_grow", after=lambda *_: reach("grow"))
    _wrap(reshard.OnDemandGather, "serve", after=lambda _: reach("lend"))
    _wrap(writing.Save, "write_part", before=lambda *_: reach("save"))
    _wrap(Folder, "seal", before=lambda *_: reach("seal"))
    _wrap(Checkpointer, "load", before=lambda *_: reach("load"))


def turn_knobs():
    """In the operator's stead. Each worker notes the settings that it applies."""
    gradients._MIB = 100

    def knobs(session):
        turn = steps_done() + session.local_rank
        settings = Settings(turn, turn % 3, 1 + turn % 2, 1 + turn % 4, turn % 2 == 0, 1 + turn % 7)
        return dataclasses.replace(session.plan.knobs, settings=settings)

    def on_step(step):
        note("settings", step=step.number, **where(), **vars(step._tunables.profile().settings))

    Session.knobs = property(knobs)
    _wrap(Step, "__enter__", before=on_step)


def add_ballast(_layer, _inputs, output):
    """A forward hook. After "limit memory", each sample has a large activation."""
    if _short_of_memory and output.grad_fn:
        for sample in range(len(output)):
            output.grad_fn.metadata[sample] = output.new_empty(_BALLAST_BYTES, dtype=torch.uint8)


def where():
    group = _member.group
    place = {"plan": _member.rendezvous.plan.number, "rank": group.rank, "size": group.size}
    return place | {"replicas": _member.rendezvous.replicas}


def await_full_size(short_until):
    """Steps take milliseconds: the job would be over before a lost worker was back."""
    if steps_done() >= short_until and _member.group.size < _member.rendezvous.full_size:
        _until(lambda: _member.rendezvous.has_new_plan)


def await_admission(short_until):
    _until(lambda: not Path("closed").exists())
    if short_until and Path("fired-0").exists():
        _until(lambda: any(e["step"] + 1 >= short_until for e in journal(Path(), "commit")), 0.2)


def steps_done():
    return _member.replica.state.step


def _remember(member, *_):
    global _member
    _member = member


def _count_commits(step):
    plan = _member.rendezvous.plan.number
    return sum((e["plan"], e["step"]) == (plan, step) for e in journal(Path(), "commit"))


def _is_due(number, fault):
    if not (
        Path(f"fired-{number - 1}").exists() if fault.step is None else steps_done() >= fault.step
    ):
        return False
    if fault.who == LEADER:
        return _member.session.worker.leader
    group = _member.rendezvous.group
    return fault.who == ANYONE or (group is not None and group.rank == fault.who)


def _claim(number):
    try:
        Path(f"fired-{number}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _wrap(owner, name, before=lambda *_: None, after=lambda *_: None):
    original = getattr(owner, name)

    def wrapper(*arguments):
        before(*arguments)
        result = original(*arguments)
        after(*arguments)
        return result

    setattr(owner, name, wrapper)


def _until(condition, pause=0.01):
    while not condition():
        time.sleep(pause)


def _miss():
    raise Interrupted("the connection broke before the last bytes came")


def _raise():
    raise OSError("a passing error")


def _limit_memory():
    """Leave this process's allocator room for one sample, and not for two."""
    global _short_of_memory
    _short_of_memory, gpu = True, devices.module(device := _member.replica.device)
    limit = gpu.memory_reserved(device) + 1.5 * _BALLAST_BYTES
    gpu.set_per_process_memory_fraction(limit / gpu.mem_get_info(device)[1], device)


def _hold():
    _until(Path("release").exists)
    Path("release").unlink()


def _dawdle():
    time.sleep(EVALUATION_SECONDS)
    note("evaluated")


def _await_break():
    group = _member.group
    _until(lambda: group.broken)


_ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: _until(lambda: False),
    "raise": _raise,
    "miss": _miss,
    "limit memory": _limit_memory,
    "hold": _hold,
    "await request": lambda: _until(lambda: _member.session.knobs.checkpoint_request),
    "await checkpoint": lambda: _until(lambda: any(Path().glob(f"saved/*/{MANIFEST}"))),
    "await plan": lambda: _until(lambda: _member.rendezvous.has_new_plan),
    "await sigterm": lambda: _until(lambda: _member.session.terminated),
    "dawdle": _dawdle,
    "await break": _await_break,
}

"""The last collective of an Elastic step, which `ElasticManager.vote` makes.

A rank that reads its result knows that every rank has sent all its gradients, so it may commit. The
same all-reduce carries the step boundary's `Vote`, so that no other is needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trimtab.distributed.communicator import Communicator, Interrupted
from trimtab.errors import Fatal
from trimtab.loops.elastic.shares import Shares
from trimtab.runtime.step_boundary import Vote

_LOSS_TOLERANCE = 1e-4  # relative; a GPU's kernels need not give the same bits twice
_WEIGHT, _SECONDS, _LOSS, _LOSS_ERROR = _COLUMNS = range(4)  # of each replica's row


@dataclass
class Ballot(Vote):
    """A `Vote`, with the fields that only the Elastic loop needs."""

    step: int = 0
    plan: int = 0  # the newest that the rank holds
    plan_squared: int = 0  # with the sum, it shows whether all hold the same
    square: float = 0.0  # of the norm of the sharded gradients that the rank owns
    retry: int = 0  # its gradients are of no use
    reconnect: int = 0  # its replica's connections are broken
    halted: int = 0  # the whole job is to stop
    early: int = 0  # its script is to see the gradients, so all will vote again at the commit
    skip: int = 0  # its script wants no update
    evaluating: int = 0  # it is in `evaluate_sum`, and in no step
    dry: int = 0  # one of its streams has too few samples for the step after this one
    news: int = 0  # its streams have moved on far enough to tell the other workers
    balance: int = 0  # rank 0 alone: slow replicas are to get smaller shares
    nonce: int = 0  # rank 0 alone: for the name of the next checkpoint


class Work(NamedTuple):
    """What a rank's passes did in a step."""

    weight: float
    loss: Tensor | float  # the sum of the weighted losses
    seconds: float
    used: list[bool]  # for each parameter, whether the rank has a gradient for it


@dataclass
class Tally(Ballot):
    """The sums of all ranks' ballots, and of their replicas' work."""

    weight: float = 0.0
    loss: float = 0.0
    seconds: Sequence[float] = ()  # for each replica
    loss_mismatch: bool = False  # the workers of some replica did not compute the same loss
    used: Sequence[bool] = ()  # for each parameter, whether any rank has a gradient for it
    common_plan: int = 0  # the newest Plan, if all ranks hold the same


def cast(
    group: Communicator, ballot: Ballot, work: Work, shares: Shares, peers: Communicator | None
) -> Tally:
    """Send this rank's ballot after its gradients, and wait for both. Every rank calls it.

    `peers` are the workers of this rank's replica. The first speaks for all, and the others only
    confirm the loss.
    """
    first = not (peers and peers.rank)
    table, row = [0.0] * len(_COLUMNS) * shares.replicas, len(_COLUMNS) * shares.index
    if first:
        table[row + _WEIGHT], table[row + _SECONDS] = work.weight, work.seconds
    values = [*table, *ballot.flatten(), *work.used]
    box = torch.tensor(values, dtype=torch.float64, device=group.device)
    if first:  # the loss stays on the device
        box[row + _LOSS] = work.loss
    if peers and peers.size > 1:  # the column's sum is then 0 if all agree
        box[row + _LOSS_ERROR] = work.loss * (1 - peers.size * first)
    group.all_reduce(box)
    group.wait()
    numbers = iter(box.tolist())
    table = list(itertools.islice(numbers, len(table)))
    weights, seconds, losses, errors = (table[column :: len(_COLUMNS)] for column in _COLUMNS)
    sums = ballot.unflatten(numbers)
    if sums.step != ballot.step * group.size:
        raise Interrupted("the ranks disagree about the step")
    if 0 < sums.evaluating < group.size and not sums.leaving:
        raise Fatal(
            f"only {sums.evaluating} of {group.size} workers called run.evaluate_sum(). Every "
            "worker must; for one alone, there is run.evaluate()"
        )
    pairs = zip(errors, losses, strict=True)
    return Tally(
        **vars(sums),
        weight=sum(weights),
        loss=sum(losses),
        seconds=seconds,
        loss_mismatch=any(abs(error) > _LOSS_TOLERANCE * abs(loss) for error, loss in pairs),
        used=[count > 0 for count in numbers],
        common_plan=ballot.plan if group.size * sums.plan_squared == sums.plan**2 else 0,
    )

"""The last collective of a step. A rank that reads it knows that every rank sent all its gradients.

It also carries whatever the ranks must agree on at this step boundary, so that none needs another.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.comm.group import Group, Interrupted

_REAL = ("weight", "square")


@dataclass(frozen=True)
class Ballot:
    """One rank's say. The tally has the same fields, each summed over the ranks."""

    step: int = 0
    plan: int = 0  # the newest that the rank holds
    plan_squared: int = 0  # with the sum, it shows whether all hold the same
    weight: float = 0.0
    square: float = 0.0  # of the norm of the sharded gradients that it owns
    redo: int = 0  # its gradients are of no use
    rewire: int = 0  # its replica's connections are broken
    leaving: int = 0  # it has had a SIGTERM
    halted: int = 0  # the whole job is to stop
    must_save: int = 0
    saving: int = 0  # it is still writing the last checkpoint
    # From rank 0 alone:
    balance: int = 0
    save_due: int = 0
    request: int = 0
    nonce: int = 0


@dataclass(frozen=True)
class Tally:
    sums: Ballot
    loss: float  # the sum of the weighted losses
    used: list[bool]  # for each parameter, whether any rank has a gradient for it
    seconds: list[float]  # for each replica, how long it worked
    common_plan: int | None  # the newest Plan, if all ranks hold the same


def cast(
    group: Group, ballot: Ballot, loss: Tensor | float, used: list[bool], seconds: list[float]
) -> Tally:
    """Send this rank's ballot after its gradients, and wait for both."""
    fields = vars(ballot)
    values = [0.0, *fields.values(), *seconds, *used]
    box = torch.tensor(values, dtype=torch.float64, device=group.device)
    box[0] = loss
    group.sum(box)
    group.finish()
    total_loss, *counts = box.tolist()
    group.check()
    if counts[0] != ballot.step * group.size:
        raise Interrupted("the ranks disagree about the step")
    sums = Ballot(**{n: c if n in _REAL else int(c) for n, c in zip(fields, counts, strict=False)})
    same_plan = group.size * sums.plan_squared == sums.plan**2
    rest = counts[len(fields) :]
    flags = [count > 0 for count in rest[len(seconds) :]]
    return Tally(sums, total_loss, flags, rest[: len(seconds)], ballot.plan if same_plan else None)

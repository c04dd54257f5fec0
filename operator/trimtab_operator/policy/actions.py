"""What a decision asks of its edge. Each action is safe to repeat."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trimtab.protocol.probe import Assignment
from trimtab_operator.api.status import Status


@dataclass(frozen=True)
class CreatePod:
    name: str
    shun: tuple[str, ...] = ()  # nodes on which it must not run
    dislike: tuple[str, ...] = ()  # nodes on which it runs only for want of another


@dataclass(frozen=True)
class DeletePod:
    name: str
    force: bool = False  # without waiting for its kubelet


@dataclass(frozen=True)
class DeleteJob:
    pass


Action = CreatePod | DeletePod | DeleteJob


@dataclass(frozen=True)
class Outcome:
    """The status must be stored before any of the actions is taken, or its Plan is sent."""

    status: Status
    actions: tuple[Action, ...] = ()
    assignments: Mapping[str, Assignment] = field(default_factory=dict)  # a preflight's, by pod

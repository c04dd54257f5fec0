"""Undo what a script did during a step that was not committed, so that a redo counts only once.

That covers `state=`, the optimizers' settings, and weights that the script itself writes to. To
copy all of those in every step would cost a model's memory. So a large tensor is only watched,
until a step is seen to change it before its commit.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trimtab import drift
from trimtab.optimizers import Optimizers
from trimtab.state import Stateful

_SMALL_BYTES = 32 << 20


class Rollback:
    def __init__(
        self, weights: Mapping[str, Tensor], optimizers: Optimizers, extras: Mapping[str, Stateful]
    ) -> None:
        self._optimizers = optimizers
        self._items: list[_Weights | _Extra] = [_Weights(weights)]
        self._items += [_Extra(name, extra) for name, extra in extras.items()]
        self._groups: list[dict[str, Any]] | None = None  # while there is something to undo

    def keep(self) -> None:
        """As a step is offered."""
        self._groups = [dict(group) for group in self._optimizers.param_groups]
        for item in self._items:
            item.keep()

    def learn(self) -> None:
        """Just before the update. What has changed by now will be copied from the next step on."""
        for item in self._items:
            item.learn()

    def forget(self) -> None:
        """The state has moved on, by an update or by a peer's."""
        self._groups = None

    @torch.no_grad()
    def restore(self) -> None:
        if self._groups is None:
            return
        for group, kept in zip(self._optimizers.param_groups, self._groups, strict=False):
            group.update(kept)
        for item in self._items:
            item.restore()


class _Weights:
    """Small ones are copied for a process's first step, which has had no chance to learn."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights, self._written = dict(weights), set[str]()
        self._versions: dict[str, int] = {}
        self._copies: dict[str, Tensor] = {}
        self._copied, room = set[str](), _SMALL_BYTES
        for name in sorted(weights, key=lambda name: weights[name].nbytes):
            if (room := room - weights[name].nbytes) >= 0:
                self._copied.add(name)

    def keep(self) -> None:
        self._versions = {name: each._version for name, each in self._weights.items()}
        self._copies = {name: self._weights[name].detach().clone() for name in self._copied}

    def learn(self) -> None:
        self._written |= self._changed()
        self._copied = self._written

    def restore(self) -> None:
        for name in self._changed():
            if name not in self._copies:
                raise _cannot_undo(f"the weight {name}")
            self._weights[name].copy_(self._copies[name])

    def _changed(self) -> set[str]:
        return {
            name for name, each in self._weights.items() if each._version != self._versions[name]
        }


class _Extra:
    """One object of `state=`: its `state_dict` as a pickle, with the tensors apart."""

    def __init__(self, name: str, extra: Stateful) -> None:
        self._name, self._extra = name, extra
        self._changes = self._copied = False
        self._pickle, self._tensors = b"", list[Tensor]()  # copies, or else samples

    def keep(self) -> None:
        self._pickle, tensors = _split(self._extra.state_dict())
        self._copied = self._changes or sum(each.nbytes for each in tensors) <= _SMALL_BYTES
        self._tensors = [self._watched(each).clone() for each in tensors]

    def learn(self) -> None:
        if not self._copied:
            self._changes = self._differ(_split(self._extra.state_dict())[1])

    def restore(self) -> None:
        data, tensors = _split(self._extra.state_dict())
        if self._differ(tensors) and not self._copied:
            raise _cannot_undo(f"state[{self._name!r}]")
        if data != self._pickle or self._differ(tensors):
            kept = self._tensors if self._copied else tensors
            self._extra.load_state_dict(_Joiner(self._pickle, kept).load())

    def _watched(self, tensor: Tensor) -> Tensor:
        """By value, since a write through `.data` leaves no other trace."""
        return tensor.detach() if self._copied else drift.sample(tensor)

    def _differ(self, tensors: list[Tensor]) -> bool:
        if len(tensors) != len(self._tensors):
            return True
        return not all(map(torch.equal, map(self._watched, tensors), self._tensors))


def _cannot_undo(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} changed in a step that must be done again, and is too large to have been copied. "
        "Change it after the commit, under `if step.committed:`"
    )


class _Splitter(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[Tensor] = []

    # Unlike `persistent_id`, this is not called for each number of a long list.
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return NotImplemented
        self.tensors.append(value)
        return _tensor, (len(self.tensors) - 1,)


class _Joiner(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        ours = (module, name) == (__name__, _tensor.__name__)
        return self._tensors.__getitem__ if ours else super().find_class(module, name)


def _tensor(index: int) -> None:
    """Stands for a tensor in a pickle, and is never called."""


def _split(tree: Any) -> tuple[bytes, list[Tensor]]:
    splitter = _Splitter(stream := io.BytesIO())
    splitter.dump(tree)
    return stream.getvalue(), splitter.tensors

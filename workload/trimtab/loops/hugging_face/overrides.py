"""Find out what a Trainer's own `compute_loss` and `training_step` do, as TRL's SFTTrainer has.

A micro-batch can go to another rank if its gradient is a function of that micro-batch alone. Such
methods also gather metrics and count tokens, which is harmless unless it comes back into the loss.
So the trial changes all of that, and looks at the loss again. `IndependenceTest` calls this, inside
`isolated`. Each `against_` function returns why the micro-batches must stay, or "".
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trimtab.loops.hugging_face.attributes import added_attributes, stock_trainer
from trimtab.patching import replaced

_COLLECTIVES = "gather", "gather_for_metrics", "reduce", "pad_across_processes"


class Unmovable(Exception):
    """The result of a pass depends on the rank that makes it, or may."""


def loss_scaled_for(trainer: Any, world: int) -> contextlib.AbstractContextManager[Any]:
    """Have a loss that multiplies itself by the number of ranks take `world` for that number."""
    # A property. The state behind it sizes gathered tensors, and accelerate resets it at will.
    return mock.patch.object(type(trainer.accelerator), "num_processes", world)


@contextlib.contextmanager
def isolated(trainer: Any) -> Iterator[None]:
    """Give the Trainer copies of its added attributes, no peers, no log and no progress to read."""
    before, added = dict(vars(trainer)), added_attributes(trainer)
    shared = [trainer, *(each for name, each in before.items() if name not in added)]
    shared += [each for each in added.values() if isinstance(each, nn.Module)]
    memo = {id(each): each for each in shared}
    vars(trainer).update({name: _copy(name, each, memo) for name, each in added.items()})
    trainer.log = lambda *_, **__: None
    # A term that is off at this step may be on at a later one.
    trainer.state = _Hidden("its loss may change with the step, since it reads the Trainer's state")
    trainer.current_gradient_accumulation_steps = 1
    try:
        with _collectives(trainer, lambda tensor: tensor):
            yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)


def against_own_step(trainer: Any, training_step: Callable[..., Any], batch: Any) -> str:
    """`training_step` must only hand a micro-batch on to the stock one, as in a context."""
    items, loss, inputs, calls = torch.ones(()), torch.ones(()), dict(batch), []

    def stock(_: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        calls.append([id(model), {k: id(v) for k, v in inputs.items()}, id(num_items_in_batch)])
        return loss

    reason, numbers = "its training_step does more than call the Trainer's", _numbers(trainer)
    with mock.patch.object(stock_trainer(), "training_step", stock), _NoOperations(reason):
        result = training_step(trainer.model, inputs, items)
    expected = [[id(trainer.model), {k: id(v) for k, v in batch.items()}, id(items)]]
    return "" if result is loss and (calls, _numbers(trainer)) == (expected, numbers) else reason


def against_own_loss(trainer: Any, measure: Callable[[int], Tensor], tolerance: float) -> str:
    """The loss must not depend on other ranks, on which rank this is, or on earlier passes.

    `measure` returns the loss and the gradient's norm, for the first or the second micro-batch.
    """
    numbers, alone = _numbers(trainer), measure(0)
    counters = [name for name, value in _numbers(trainer).items() if numbers.get(name) != value]
    reason = "its loss depends on other ranks or on earlier micro-batches"
    ranks = trainer.args.distributed_state
    other = {"process_index": ranks.process_index + 1, "num_processes": ranks.num_processes + 1}
    with (
        replaced(trainer, **dict.fromkeys(counters, _Counter(reason))),
        loss_scaled_for(trainer, ranks.num_processes),
        replaced(trainer.accelerator.state, **other),
        replaced(ranks, **other),
        _collectives(trainer, lambda tensor: 2 * tensor + 1),
    ):
        measure(1)
        again = measure(0)
    return "" if torch.allclose(again, alone, rtol=tolerance, atol=0) else reason


def against_own_scale(trainer: Any, loss: Callable[[float], Tensor], tolerance: float) -> str:
    """What is divided by all ranks' items must be multiplied by `accelerator.num_processes`.

    A loss that has the number of ranks from elsewhere is beyond `loss_scaled_for`. `loss` takes
    `num_items_in_batch`.
    """
    with loss_scaled_for(trainer, 1):
        whole = loss(1.0)
        divided = whole - loss(2.0)
    with loss_scaled_for(trainer, 2):
        doubled = loss(1.0) - loss(2.0)
    if (doubled - 2 * divided).abs() <= tolerance * whole.abs():
        return ""
    return "its loss takes num_items_in_batch, but does not scale with accelerator.num_processes"


def _collectives(
    trainer: Any, change: Callable[[Tensor], Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Have the accelerator's collectives return this rank's tensors, changed."""

    def collective(data: Any, *_: Any, **__: Any) -> Any:
        return tree_map_only(Tensor, change, data)

    return replaced(trainer.accelerator, **dict.fromkeys(_COLLECTIVES, collective))


def _numbers(trainer: Any) -> dict[str, Any]:
    added = added_attributes(trainer)
    return {name: value for name, value in added.items() if isinstance(value, int | float)}


def _copy(name: str, value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, contextlib.AbstractContextManager):  # such as activation offloading
        return value
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # such as a loader's iterator
        return _Hidden(f"its loss uses the Trainer's {name}, of which a trial can make no copy")


class _Hidden:
    """Takes the place of a value, and ends the trial if it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unmovable(self._reason)

    __getattr__ = __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __mod__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __sub__ = _refuse
    __next__ = __float__ = __index__ = _refuse


class _Counter(_Hidden):
    """A number that may be added to, and never read."""

    def __add__(self, _: Any) -> _Counter:
        return self


class _NoOperations(TorchDispatchMode):
    def __init__(self, reason: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reason = reason

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unmovable(self._reason)

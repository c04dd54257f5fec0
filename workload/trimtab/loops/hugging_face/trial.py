"""Try the Trainer's loss on a few samples, to learn how its steps may be cut and shared out.

Many models take `num_items_in_batch` and ignore it, or add a term, so only a trial can tell.
`BatchPlanner` runs it once at each start. It leaves the model, the Trainer, the collator and the
random generators as they were.
"""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trimtab.data import generators
from trimtab.loops.hugging_face import overrides
from trimtab.loops.hugging_face.attributes import added_attributes
from trimtab.loops.hugging_face.overrides import Unmovable

_CANDIDATES = 16  # of which the shortest and the longest are tried together, so that one is padded
_SAMPLES = 4
_IGNORED = -100
_KEEPS_STATE = "its forward pass changes the model"


class IndependenceResult(NamedTuple):
    """What a trial has found. Each string is a reason for people to read, or empty."""

    against_resizing: str = ""  # its micro-batches cannot go to other ranks
    against_recutting: str = ""  # the loss depends on where they are cut
    against_tuning: str = ""  # they are cut anew only on the user's word, or for lack of memory
    draws: bool = False  # the forward pass takes random numbers, or may


def without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a batch in which every label is masked."""
    labels = (name for name in ("labels", "shift_labels") if torch.is_tensor(batch.get(name)))
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED) for name in labels}}


class IndependenceTest:
    """Tests whether the loss is a sum over samples that do not affect each other.

    `fetch` returns the samples at those positions of the first steps. `own` has the Trainer's
    `compute_loss` and `training_step` by name, if they are not the stock ones.
    """

    def __init__(
        self,
        trainer: Any,
        fetch: Callable[[range], list[Any]],
        collate: Callable[[list[Any]], Any],
        own: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._trainer, self._fetch, self._collate, self._own = trainer, fetch, collate, own
        self._model, self._device = trainer.model, trainer.args.device
        others = (
            each for each in added_attributes(trainer).values() if isinstance(each, nn.Module)
        )
        self._modules = nn.ModuleList([self._model, *others])  # such as a teacher

    def run(self, against_recutting: str) -> IndependenceResult:
        """Make the trial. If recutting is ruled out already, one forward pass is enough."""
        draws, movable = True, not self._own
        isolated = overrides.isolated(self._trainer) if self._own else contextlib.nullcontext()
        try:
            with self._without_trace(), isolated:
                # A collator may have a generator of its own, and a reference to the model.
                self._collate = copy.deepcopy(self._collate, {id(self._model): self._model})
                draws = self._watch_a_pass()
                if reason := self._try_own_step() or self._try_own_loss():
                    raise Unmovable(reason)
                movable = True
                if against_recutting:
                    return IndependenceResult(against_recutting=against_recutting, draws=draws)
                return self._try_recutting(draws)
        except Unmovable as error:
            return IndependenceResult(str(error), str(error))
        except Exception as error:  # such as a collator that cannot pad; training may never meet it
            reason = f"a trial of its loss raised {type(error).__name__}: {error}"
            if not movable:
                return IndependenceResult(reason, reason)
            return IndependenceResult(against_recutting=against_recutting or reason, draws=draws)

    def _watch_a_pass(self) -> bool:
        """Return whether a pass draws random numbers. It has the script's size, known to work."""
        batch = self._micro_batch(0)
        self._model.train()
        state, drawn = _state_of(self._modules), self._generators()
        with _Guard(self._modules):
            self._terms(batch, 1.0, gradients=False)
        if not state.items() <= _state_of(self._modules).items():
            raise Unmovable(_KEEPS_STATE)
        return self._generators() != drawn

    def _try_own_step(self) -> str:
        if "training_step" not in self._own:
            return ""
        batch = self._micro_batch(0)
        return overrides.against_own_step(self._trainer, self._own["training_step"], batch)

    def _try_own_loss(self) -> str:
        if "compute_loss" not in self._own:
            return ""
        trainer, batches = self._trainer, [self._micro_batch(0), self._micro_batch(1)]

        def loss(items: float, number: int = 0) -> torch.Tensor:
            with generators.preserved(self._device):
                return self._terms(batches[number], items, gradients=False)[0].float().cpu()

        def measure(number: int) -> torch.Tensor:
            with generators.preserved(self._device), _Guard(self._modules):
                norm = _norms(self._terms(batches[number], 1.0, gradients=True)).norm()
            return torch.stack([loss(1.0, number), norm])

        tolerance = 1e-6 if self._is_precise() else 1e-2
        reason = overrides.against_own_loss(trainer, measure, tolerance)
        if reason or not trainer.args.average_tokens_across_devices:
            return reason
        return overrides.against_own_scale(trainer, loss, max(tolerance, 1e-4))

    def _try_recutting(self, draws: bool) -> IndependenceResult:
        by_size = sorted(self._fetch(range(_CANDIDATES)), key=_size)
        samples = [by_size[0], by_size[-1], *by_size[1 : _SAMPLES - 1]]
        reason = self._compare_labels(samples) or self._compare(samples, draws, gradients=False)
        doubt = "it draws random numbers, as dropout does" if draws else ""
        try:
            # A small term may hide in the loss's rounding, or be added in the backward pass only.
            reason = reason or self._compare(samples[:2], draws, gradients=True)
        except torch.OutOfMemoryError:
            doubt = "a trial of its gradients ran out of memory"
        return IndependenceResult(against_recutting=reason, against_tuning=doubt, draws=draws)

    def _compare_labels(self, samples: list[Any]) -> str:
        drawn = self._generators()
        whole = self._batch(samples)
        if self._generators() != drawn:
            return "its collator is random"
        if not torch.is_tensor(whole.get("labels")):
            return "its batches have no labels to count"
        if self._count(whole) != sum(self._count(self._batch([each])) for each in samples):
            return "a sample's loss depends on the others in its micro-batch, through padding"
        return ""

    def _compare(self, samples: list[Any], draws: bool, gradients: bool) -> str:
        """The loss must be a sum over the labels, divided by the step's `num_items_in_batch`."""
        self._model.train()
        if any(map(torch.any, self._terms(self._batch(samples), math.inf, gradients))):
            return "not all of its loss is divided by num_items_in_batch"
        if any(map(torch.any, self._terms(without_labels(self._batch(samples)), 1.0, gradients))):
            return "its loss has a term that does not come from its labels"
        self._model.train(not draws)
        errors = [each.clone() for each in self._terms(self._batch(samples), 1.0, gradients)]
        norms = _norms(errors)
        for sample in samples:
            torch._foreach_sub_(errors, self._terms(self._batch([sample]), 1.0, gradients))
        tolerance = 1e-4 if self._is_precise() else 5e-2 if gradients else 1e-2
        # The mean is there for gradients that are nothing but rounding, such as a key bias's.
        if not (_norms(errors) <= tolerance * (norms + norms.mean() / 10)).all():
            return "a sample's loss depends on the others in its micro-batch"
        return ""

    def _terms(self, batch: Any, items: float, gradients: bool) -> list[torch.Tensor]:
        """Return the loss, or else its gradients. No parameter's `grad` changes."""
        trainer, count = self._trainer, torch.tensor(items, device=self._device)
        with torch.set_grad_enabled(gradients), trainer.accelerator.autocast():
            inputs = trainer._prepare_inputs(batch)  # a copy, which the loss may take apart
            loss = trainer.compute_loss(self._model, inputs, num_items_in_batch=count)
        if not gradients:
            return [loss]
        trained = [each for each in self._model.parameters() if each.requires_grad]
        return list(torch.autograd.grad(loss, trained, materialize_grads=True))

    def _micro_batch(self, number: int) -> Any:
        size = self._trainer.args.per_device_train_batch_size
        return self._collate(self._fetch(range(number * size, (number + 1) * size)))

    def _batch(self, samples: list[Any]) -> Any:
        return self._collate(copy.deepcopy(samples))  # some collators take their samples apart

    def _count(self, batch: Any) -> int:
        """Count a batch's labels as the Trainer does, but on this rank alone."""
        labels = batch["labels"][..., 1:] if self._trainer._loss_shifts_labels else batch["labels"]
        return int(batch.get("shift_labels", labels).ne(_IGNORED).sum())

    def _is_precise(self) -> bool:
        plain = self._device.type == "cpu" and self._trainer.accelerator.mixed_precision == "no"
        return plain and all(each.element_size() >= 4 for each in self._model.parameters())

    def _generators(self) -> list[Any]:
        leaves = tree_leaves(generators.states(self._device))
        return [each.tolist() if hasattr(each, "tolist") else each for each in leaves]

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        modules = self._modules.modules()
        tables = [(table, dict(table)) for each in modules for table in (vars(each), each._buffers)]
        tensors = [(each, each.data) for each in _tensors(self._modules)]
        try:
            with generators.preserved(self._device):
                yield
        finally:
            for table, before in tables:
                table.clear()
                table.update(before)
            for tensor, data in tensors:
                tensor.data = data


class _Guard(TorchDispatchMode):
    """Stops a forward pass before it reaches another rank, or writes to the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {each.untyped_storage().data_ptr() for each in _tensors(model)} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Unmovable("its ranks exchange tensors in the forward pass")
        written = filter(torch.is_tensor, tree_leaves(args[:1]) if func._schema.is_mutable else ())
        if any(each.untyped_storage().data_ptr() in self._storages for each in written):
            raise Unmovable(_KEEPS_STATE)
        return func(*args, **kwargs or {})


def _state_of(model: nn.Module) -> dict[str, int]:
    """Return where a model's weights and saved buffers lie, and the values of its counters."""
    state = {name: each.data_ptr() for name, each in model.named_parameters()}
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                state[name] = buffer.data_ptr()
        state |= {f"{prefix}.{name}": n for name, n in vars(module).items() if type(n) is int}
    return state


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.float().norm().cpu() for each in tensors])


def _size(sample: Any) -> int:
    fields = sample.values() if isinstance(sample, Mapping) else [sample]
    shapes = (getattr(each, "shape", [len(each)] if type(each) is list else []) for each in fields)
    return sum(map(math.prod, shapes))

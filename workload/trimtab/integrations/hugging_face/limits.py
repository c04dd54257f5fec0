"""What can be changed under a Trainer without changing its model. Answers are reasons, or ""."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset

from trimtab.data.fetch import generators_preserved
from trimtab.tuning.model import batch_norms

_DATA_PARALLEL = "NO", "MULTI_CPU", "MULTI_GPU"
_LOADING = "get_train_dataloader", "get_resumed_dataloader", "_get_dataloader", "_get_train_sampler"
_WEIGHING = (
    "compute_loss", "training_step", "get_batch_samples", "_get_num_items_in_batch", "_run_epoch",
    "_inner_training_loop", "set_initial_training_values",
)  # fmt: skip
PROBE_SAMPLES = 4


def parallelism(trainer: Any) -> str:
    """Unless each rank holds the whole model, and rank 0 can save it alone."""
    if (kind := trainer.accelerator.distributed_type.value) not in _DATA_PARALLEL:
        return f"it runs under {kind}"
    sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if sharded or getattr(trainer.accelerator, "parallelism_config", None):
        return "its model is sharded"
    return ""


def against_loading(trainer: Any) -> str:
    """Why Trimtab's loader could not give the steps the samples that the Trainer's would."""
    args, dataset, config = trainer.args, trainer.train_dataset, trainer.args.accelerator_config
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    strategy = args.train_sampling_strategy
    dealt_as_usual = config.even_batches and not (config.split_batches or config.dispatch_batches)
    reasons = {
        "its dataset is not map-style": not sized,
        "its dataset has set_epoch": hasattr(dataset, "set_epoch"),
        f"its train_sampling_strategy is {strategy}": strategy not in ("random", "sequential"),
        "its accelerator_config changes the order": not (
            dealt_as_usual and config.use_seedable_sampler
        ),
        "it sets auto_find_batch_size": args.auto_find_batch_size,
        "it drives several GPUs from one process": args.n_gpu > 1,
    }
    return parallelism(trainer) or _overridden(trainer, _LOADING) or _first(reasons)


def against_resizing(trainer: Any) -> str:
    """Why its micro-batches could not go to other ranks."""
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    reasons = {
        "its model has batch norm": bool(batch_norms(trainer.model)),
        f"{optimizer} steps in the backward pass": "lomo" in optimizer or "layerwise" in optimizer,
        "it sets ddp_static_graph": trainer.args.ddp_static_graph,
    }
    return _overridden(trainer, _WEIGHING) or _first(reasons)


def against_recutting(
    trainer: Any, world: int, samples: Callable[[], list[Any]], collate: Callable[[list[Any]], Any]
) -> str:
    """Why its steps could not be cut into other micro-batches. It makes a few forward passes.

    The loss must be a sum over the samples, divided by the step's `num_items_in_batch`. Many
    models take that argument and ignore it, or add a term, so only a trial can tell.
    """
    reasons = {
        "it has a compute_loss_func": trainer.compute_loss_func is not None,
        "its model takes no num_items_in_batch": not trainer.model_accepts_loss_kwargs,
        "average_tokens_across_devices is off": world > 1
        and not trainer.args.average_tokens_across_devices,
        "loss_is_scaled_for_ga is off": getattr(trainer, "loss_is_scaled_for_ga", None) is False,
    }
    if reason := _first(reasons):
        return reason
    try:
        with _without_trace(trainer):
            return _try_recutting(trainer, samples, collate)
    except Exception as error:  # such as a collator that cannot pad; training may never meet it
        return f"a trial with {PROBE_SAMPLES} samples raised {type(error).__name__}: {error}"


def _try_recutting(
    trainer: Any, samples: Callable[[], list[Any]], collate: Callable[[list[Any]], Any]
) -> str:
    def loss(batch: Any, items: float) -> float:
        inputs = trainer._prepare_inputs(batch)
        count = torch.tensor(items, device=trainer.args.device)
        return float(trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count))

    fetched = samples()
    before = _generators()
    whole = collate(fetched)
    if _generators() != before:
        return "its collator is random"
    if not isinstance(whole.get("labels"), torch.Tensor):
        return "its batches have no labels to count"
    trainer.model.train()
    if loss(whole, math.inf) != 0:
        return "not all of its loss is divided by num_items_in_batch"
    trainer.model.eval()
    together, apart = loss(whole, 1.0), sum(loss(collate([each]), 1.0) for each in samples())
    exact = trainer.args.device.type == "cpu" and trainer.accelerator.mixed_precision == "no"
    exact = exact and all(each.element_size() >= 4 for each in trainer.model.parameters())
    if not math.isclose(together, apart, rel_tol=1e-4 if exact else 1e-2):
        return "a sample's loss depends on the others in its micro-batch"
    return ""


@contextlib.contextmanager
def _without_trace(trainer: Any) -> Iterator[None]:
    device = trainer.args.device
    modes = {module: module.training for module in trainer.model.modules()}
    buffers = [(each, each.clone()) for each in trainer.model.buffers()]
    gpus = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with torch.no_grad(), generators_preserved(), gpus, trainer.accelerator.autocast():
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training
            for buffer, value in buffers:
                buffer.copy_(value)


def _generators() -> object:
    import numpy  # transformers needs it too

    _, key, *rest = numpy.random.get_state()
    return random.getstate(), torch.get_rng_state().tolist(), list(key), rest


def _overridden(trainer: Any, names: Sequence[str]) -> str:
    def is_stock(name: str) -> bool:
        owner = next(each for each in type(trainer).__mro__ if name in vars(each))
        return name not in vars(trainer) and owner.__module__ == "transformers.trainer"

    return _first({f"it overrides {name}": not is_stock(name) for name in names})


def _first(reasons: dict[str, Any]) -> str:
    return next((reason for reason, holds in reasons.items() if holds), "")

"""Activation checkpointing on a model's repeated blocks, which `ElasticSettings` switches.

A block is run twice, so it must be a function of its arguments, its weights and torch's random
numbers. A worker's second step checks that, before the setting is used, and each checkpointed call
checks again.

The model is changed only for the length of a step, so a copy or a pickle of it shows no trace.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from trimtab.parallel.tensor.lockstep import Lockstep
from trimtab.patching import replaced

_PLAIN = type(None), bool, int, float, str, slice, torch.dtype, torch.device
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
_FLAG, _FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"  # Hugging Face's
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class ImpureBlock(BaseException):
    """A checkpointed block has side effects, so it must not be run a second time."""


class _WithGradients:
    """A value for Hugging Face's switch that is on only where a backward pass can follow.

    Older versions drop the cache under `no_grad` too, and a script may be filling one there.
    """

    def __bool__(self) -> bool:
        return torch.is_grad_enabled()


class ActivationCheckpointing:
    """Finds a model's blocks, checks that they can run twice, and wraps them for a step."""

    def __init__(self, model: nn.Module, lockstep: Lockstep | None) -> None:
        """`lockstep` is that of a sharded model."""
        modules, self._lockstep = list(model.modules()), lockstep
        self._blocks = list(dict.fromkeys(_find_blocks(model)))
        self._modules = {block: list(block.modules()) for block in self._blocks}
        supported = any(getattr(each, "supports_gradient_checkpointing", False) for each in modules)
        self._switches = [each for each in modules if supported and hasattr(each, _FLAG)]
        self.possible = bool(self._blocks) and not any(map(_is_compiled, modules))
        self.proven = False  # a step has been committed with the switch turned
        if any(getattr(getattr(m, "config", None), "num_kv_shared_layers", 0) for m in modules):
            self.possible = False  # its layers pass keys on in a cache, which the switch takes away
        self._tries = 0  # tries at a step

    @property
    def by_script(self) -> bool:
        """Whether the script itself has turned checkpointing on. Ask outside a step."""
        return any(getattr(each, _FLAG) for each in self._switches)

    @contextlib.contextmanager
    def during_step(self, wanted: bool | None) -> Iterator[None]:
        """Turn checkpointing on or off for one step, or with None leave it as the script set it.

        The caller must not ask for a change once `possible` is False.
        """
        self._tries += 1
        if self._tries == 2 and _has_compiled():  # perhaps a function that calls the model
            self.possible = False
        examine = self._tries == 2 and self.possible
        change = wanted is not None and wanted != self.by_script
        with contextlib.ExitStack() as stack:
            if self.possible and (examine or (change and not self.proven)):
                stack.enter_context(self._comparing_buffers())
            for module in self._switches if change else ():
                switch = {_FLAG: wanted and _WithGradients(), _FUNCTION: self._checkpoint}
                stack.enter_context(replaced(module, **switch))
            if self._switches and self.possible and (change or examine):
                check = functools.partial(self._refuse_prefix, change)
                hook = self._blocks[0].register_forward_pre_hook(check, with_kwargs=True)
                stack.enter_context(hook)
            for block in self._blocks if not self._switches and (change or examine) else ():
                forward = functools.partial(self._forward, block, block.forward, change)
                stack.enter_context(replaced(block, forward=forward))
            yield

    @contextlib.contextmanager
    def _comparing_buffers(self) -> Iterator[None]:
        """Check the buffers by value, since a change through `.data` leaves no other trace."""

        def buffers() -> list[Tensor]:
            return [each for block in self._blocks for each in block.buffers()]

        before = [each.clone() for each in buffers()]
        yield
        after = buffers()
        if len(before) != len(after) or not all(map(torch.equal, before, after)):
            self.possible = False

    def _forward(
        self, block: nn.Module, forward: Callable[..., Any], on: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs = list(_leaves((args, *kwargs.values())))
        before, draws = self._traces(block, inputs), _generator_states()

        def call(*_: Tensor) -> Any:
            unchanged = before == self._traces(block, inputs)  # since the first run, in a second
            self._require(unchanged, on)
            return forward(*args, **kwargs)

        # The tensors tell `checkpoint` which devices' random numbers to rewind.
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        plain = all(isinstance(each, (Tensor, *_PLAIN)) for each in inputs)  # a cache is not
        self._require(plain and not (self._lockstep and self._lockstep.diverged), on)
        output = self._checkpoint(call, *tensors) if on else forward(*args, **kwargs)
        self._require(before == self._traces(block, inputs) and draws == _generator_states(), on)
        return output

    def _refuse_prefix(self, on: bool, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Hugging Face's switch drops the cache, and with it whatever the script has put there."""
        if not torch.compiler.is_compiling():
            caches = (each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length"))
            self._require(not any(each.get_seq_length() for each in caches), on)

    def _require(self, condition: bool, on: bool) -> None:
        if not condition:
            self.possible = False
            if on:
                raise ImpureBlock

    def _checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A replica's workers must repeat the same collectives, and end with the same seed.
        with set_checkpoint_early_stop(self._lockstep is None):
            return checkpoint(function, *args, use_reentrant=False, **kwargs)

    def _traces(self, block: nn.Module, inputs: list[Any]) -> list[Any]:
        """Return a summary of all that a block could change before its second run."""
        traces = [self._lockstep and self._lockstep.diverged, *map(_trace, inputs)]
        for module in self._modules[block]:
            traces.append(module.training)
            traces += (_trace(v) for k, v in vars(module).items() if k not in _MODULE_FIELDS)
            traces += map(_trace, (*module._buffers.values(), *module._parameters.values()))
        return traces


def _generator_states() -> list[Any]:
    """Return the states of the generators that `checkpoint` does not rewind."""
    numpy = sys.modules.get("numpy")
    return [random.getstate(), numpy and pickle.dumps(numpy.random.get_state(legacy=False))]


def _trace(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else value._version
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, random.Random):
        return value.getstate()
    if generator := getattr(value, "bit_generator", None):  # numpy's
        return repr(generator.state)
    if isinstance(value, list | dict | set):
        return id(value), len(value)
    return value if isinstance(value, int | str) else id(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that have layers, and a sibling of their class in a list."""
    children = list(module.children())
    kinds = Counter(map(type, children)) if isinstance(module, _CONTAINERS) else Counter[type]()
    for child in children:
        callable_ = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        layered = any(True for layer in child.children() for _ in layer.parameters())
        if kinds[type(child)] > 1 and callable_ and layered:
            yield child
        else:
            yield from _find_blocks(child)


def _is_compiled(module: nn.Module) -> bool:
    wrapped = hasattr(module, "_orig_mod") or isinstance(module, torch.jit.ScriptModule)
    return wrapped or getattr(module, "_compiled_call_impl", None) is not None


def _has_compiled() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and utilities.counters.get("stats"))

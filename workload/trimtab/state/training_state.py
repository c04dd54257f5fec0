"""Capture the script's model, optimizers and extras, and restore them from another's capture.

Peers and checkpoints both move a state in three steps: the receiver calls `prepare` with the
donor's skeleton, fills the tensors that it gets, and calls `adopt`. Nothing here communicates.
"""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trimtab.data.cursor import Cursor
from trimtab.state.capture import (
    HOLE,
    Capture,
    Skeleton,
    Slice,
    StoredState,
    TensorSpec,
    TreePath,
    dotted,
    map_leaves,
)
from trimtab.state.drift import WeightFingerprint
from trimtab.state.optimizers import OTHER_KEYS, Optimizers, parameters_of, rekey
from trimtab.state.spans import Stripes

_EXTRA_STATE = "._extra_state"  # in the names of what modules' `get_extra_state` returns
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_NO_DATA = Cursor(length=1, shuffle=False, seed=0, global_batch_size=1)


class StateError(ValueError):
    """The state cannot be captured, or does not fit this script."""


class Stateful(Protocol):
    """What each extra in `state=` must implement."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class LocalState(Protocol):
    """State that differs between ranks and is no tensor, such as the positions of their streams."""

    def dump(self) -> dict[str, bytes]:
        """Return what this rank holds, by names that do not depend on which rank that is."""

    def load(self, stored: Mapping[str, bytes]) -> None:
        """Take what this rank needs of all ranks' dumps. The rest of the state is loaded."""


class TrainingState:
    """The script's model, optimizers and `state=` extras, with the step and the data cursor.

    `stripes` returns the parameters that are tensor-parallel shards at the moment.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        extras: Mapping[str, Stateful],
        stripes: Callable[[], Mapping[Tensor, Stripes]] = dict,
        *,
        cursor: Cursor = _NO_DATA,
    ) -> None:
        self.step = 0  # steps committed
        self.cursor = cursor
        self._parameter_stripes = stripes
        self._model, self.optimizers = _unwrap(model), Optimizers(optimizer)
        self.extras = dict(extras)
        self.local: list[LocalState] = []
        for name, extra in self.extras.items():
            for method in ("state_dict", "load_state_dict"):
                if not callable(getattr(extra, method, None)):
                    raise StateError(f"state[{name!r}], a {type(extra).__name__}, has no {method}")
        skeleton, _ = self._flatten()
        self._buffers = skeleton.buffers
        # Kept, since between passes FSDP2 may show other parameters in the place of its shards.
        self._weights = self._parameters()

    def advance(self) -> int:
        """Count one more step, and return the count."""
        self.step, self.cursor = self.step + 1, self.cursor.advanced()
        return self.step

    def fingerprint(self) -> WeightFingerprint:
        """Return a fingerprint of all that must be the same on every worker."""
        groups, shards = self.optimizers.param_groups, self._parameter_stripes()
        values = {
            **{f"the learning rate of group {n}": each.get("lr") for n, each in enumerate(groups)},
            **{f"state[{name!r}]": extra.state_dict() for name, extra in self.extras.items()},
            **{f"model.{name}": each for name, each in self._weights.items() if each not in shards},
        }
        return WeightFingerprint(self.step, values, self._buffers)

    def unsplit_weights(self) -> dict[str, Tensor]:
        """Return the model's live parameters and buffers, without tensor-parallel shards."""
        weights, shards = self._model.state_dict(keep_vars=True), self._parameter_stripes()
        tensors = {name: each for name, each in weights.items() if isinstance(each, Tensor)}
        return {n: t for n, t in tensors.items() if t not in shards and _EXTRA_STATE not in n}

    def capture(self) -> Capture:
        """Return the state for a peer or a checkpoint. It copies no tensor."""
        (skeleton, tensors), stripes = self._flatten(), self._all_stripes()
        slices = {name: _slice(tensor, stripes.get(tensor)) for name, tensor in tensors.items()}
        local = {name: data for each in self.local for name, data in each.dump().items()}
        return Capture(skeleton.encode(), slices, self.step, self.cursor, local)

    def restore(self, stored: StoredState) -> None:
        """Load a checkpoint or a snapshot, which may have been sharded in another way."""
        capture = self.prepare(stored.skeleton)
        stored.read_into(capture.slices)
        self.adopt(capture)
        for each in self.local:
            each.load(stored.local)

    def prepare(self, skeleton: bytes) -> Capture:
        """Return tensors to receive a donor's state in. Filling them overwrites this worker's."""
        theirs, live, patterns = self._match(skeleton)
        weights = {name for name in live if name.startswith("model.") and _EXTRA_STATE not in name}
        slices, taken = {}, {_storage_address(live[name]) for name in weights}
        stripes = self._all_stripes()
        for name, spec in theirs.specs.items():
            tensor = live.get(name)
            # Tensors that share memory here may have parted ways at the donor.
            if tensor is None or (name not in weights and _storage_address(tensor) in taken):
                tensor = self._allocate(spec, patterns.get(name))
            taken.add(_storage_address(tensor))
            slices[name] = _slice(tensor, stripes.get(patterns.get(name, tensor)))
        return Capture(skeleton, slices, theirs.tree["step"], theirs.cursor)

    @torch.no_grad()
    def adopt(self, capture: Capture) -> None:
        """Load the capture that `prepare` returned, once its tensors are filled."""
        theirs, _, patterns = self._match(capture.skeleton)

        def fill(path: TreePath, leaf: Any) -> Any:
            if leaf is not HOLE:
                return leaf
            name = theirs.ties.get(dotted(path), dotted(path))
            return _distribute(capture.slices[name].tensor, patterns.get(name))

        tree = map_leaves(fill, theirs.tree)
        weights = self._model.state_dict(keep_vars=True)  # for its keys, and its modules' versions
        weights.update({key: tree["model"][_plain_name(key)] for key in weights})
        self._model.load_state_dict(weights)
        for name, parameter in self._parameters().items():
            parameter.requires_grad_(theirs.requires_grad[name])
        self._load_optimizer(tree["optimizer"], theirs.specs)
        for name, extra in self.extras.items():
            extra.load_state_dict(tree["extras"][name])
        self.step, self.cursor = capture.step, self.cursor.resumed(capture.cursor, capture.step)

    @property
    def _device(self) -> torch.device:
        devices = (parameter.device for parameter in self._model.parameters())
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {_plain_name(name): parameter for name, parameter in self._model.named_parameters()}

    def _all_stripes(self) -> dict[Tensor, Stripes]:
        """Return the stripes of sharded parameters, and of optimizer state that is shaped alike."""
        return {
            tensor: stripes
            for parameter, stripes in self._parameter_stripes().items()
            for tensor in (parameter, *self.optimizers.state_of(parameter).values())
            if isinstance(tensor, Tensor) and tensor.shape == parameter.shape
        }

    def _param_order(self) -> list[str]:
        """Return the names of the optimizer's parameters, in the order of their indices."""
        names = {id(parameter): name for name, parameter in self._parameters().items()}
        parameters = parameters_of(self.optimizers)
        for parameter in parameters:
            if id(parameter) not in names:
                raise StateError(
                    f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not "
                    "in the model: put all that trains in one module, and make the optimizer last"
                )
        return [names[id(parameter)] for parameter in parameters]

    def _flatten(self) -> tuple[Skeleton, dict[str, Tensor]]:
        """Return the state's skeleton, and its live tensors by name."""
        weights = self._model.state_dict(keep_vars=True)  # first: it makes FSDP2 reshard
        tree = {
            "model": {_plain_name(key): value for key, value in weights.items()},
            "optimizer": rekey(self.optimizers.state_dict(), dict(enumerate(self._param_order()))),
            "extras": {name: extra.state_dict() for name, extra in self.extras.items()},
            "step": self.step,
        }
        tensors: dict[str, Tensor] = {}
        ties: dict[str, str] = {}
        first_names: dict[int, str] = {}

        def extract(path: TreePath, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
                return leaf
            if (name := dotted(path)) in tensors:
                raise StateError(f"two tensors are both named {name}")
            if hasattr(leaf, "__tensor_flatten__") and not isinstance(leaf, DTensor):
                raise StateError(f"{name} is a {type(leaf).__name__}, which a copy would not keep")
            tieable = path[0] == "model" and isinstance(leaf, nn.Parameter)
            if tieable and first_names.setdefault(id(leaf), name) != name:
                ties[name] = first_names[id(leaf)]
            else:
                tensors[name] = leaf
            return HOLE

        tree = map_leaves(extract, tree)
        stripes = self._all_stripes()
        _check_extras(tensors, stripes)
        specs = {name: _spec(tensor, stripes.get(tensor)) for name, tensor in tensors.items()}
        requires_grad = {name: each.requires_grad for name, each in self._parameters().items()}
        return Skeleton(tree, specs, ties, requires_grad, self.cursor), tensors

    def _match(self, skeleton: bytes) -> tuple[Skeleton, dict[str, Tensor], dict[str, Tensor]]:
        """Check a donor's skeleton against this state.

        Return it decoded, the live tensors that can receive the donor's in place, and for each of
        the donor's tensors the local one whose sharding it is to take.
        """
        theirs, (ours, tensors) = Skeleton.decode(skeleton, self._device), self._flatten()
        _require_match(_outline(theirs), _outline(ours))
        live = {
            name: tensors[name]
            for name, spec in theirs.specs.items()
            if name in tensors and (ours.specs[name][:2] == (spec.dtype, spec.shape))
        }
        patterns, parameters = dict(live), self._parameters()
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}

        def follow(parameter: Tensor, path: TreePath, leaf: Any) -> None:
            name, spec = dotted(path), ours.specs.get(f"model.{names.get(parameter)}")
            alike = leaf is HOLE and theirs.specs[name].shape == (spec or parameter).shape
            if alike and parameter.ndim:
                patterns.setdefault(name, parameter)

        # An optimizer's state is laid out like its parameter, also where state= holds one.
        states: list[tuple[TreePath, Any, Mapping[Any, Tensor]]]
        states = [(("optimizer",), theirs.tree["optimizer"], parameters)]
        for name, extra in self.extras.items():
            if isinstance(extra, Optimizer):
                numbered = dict(enumerate(parameters_of(extra)))
                states.append((("extras", name), theirs.tree["extras"][name], numbered))
        for path, saved, owners in states:
            for key in saved["state"].keys() & owners.keys():
                change = functools.partial(follow, owners[key])
                map_leaves(change, saved["state"][key], (*path, "state", str(key)))
        return theirs, live, patterns

    def _allocate(self, spec: TensorSpec, pattern: Tensor | None) -> Tensor:
        if pattern is not None:
            return torch.empty_like(pattern, dtype=spec.dtype)
        device = "cpu" if spec.on_cpu else self._device
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)

    def _load_optimizer(self, saved: dict[str, Any], specs: Mapping[str, TensorSpec]) -> None:
        numbered = rekey(saved, {name: number for number, name in enumerate(self._param_order())})
        for group in numbered["param_groups"]:
            group["params"].sort()  # torch pairs them with its own by position
        self.optimizers.load_state_dict(numbered)
        # That cast the state to each parameter's dtype, so it would no longer equal the donor's.
        for name, parameter in self._parameters().items():
            loaded = self.optimizers.state_of(parameter)
            spec = specs.get(f"model.{name}")
            # From a run on CPUs, only torch knows which of the state belongs on the GPU.
            moved = spec and spec.on_cpu and not parameter.is_cpu
            for key, value in saved["state"].get(name, {}).items():
                if moved and isinstance(value, Tensor) and key in loaded:
                    loaded[key] = value.to(loaded[key].device)
                elif key in loaded:
                    loaded[key] = value


def _unwrap(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel):
        return _unwrap(model.module)
    return _unwrap(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def _plain_name(name: str) -> str:
    """Return a name without what torch.compile and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _outline(skeleton: Skeleton) -> dict[str, str]:
    """Return what two workers must have in common for one to take the other's state."""
    outline = {f"state[{name!r}]": "present" for name in skeleton.tree["extras"]}
    outline["the number of optimizers"] = str(len(skeleton.tree["optimizer"].get(OTHER_KEYS, [()])))
    for key in skeleton.tree["model"]:
        name = f"model.{key}"
        if name in skeleton.ties:
            outline[name] = f"tied to {skeleton.ties[name]}"
        elif (spec := skeleton.specs.get(name)) and _EXTRA_STATE not in name:
            outline[name] = f"{spec.dtype} of shape {spec.shape}"
        else:
            outline[name] = "present"
    for number, group in enumerate(skeleton.tree["optimizer"]["param_groups"]):
        outline[f"optimizer group {number}"] = "present"
        outline |= {f"the optimizer's {name}": f"in group {number}" for name in group["params"]}
    return outline


def _require_match(theirs: dict[str, str], ours: dict[str, str]) -> None:
    if differing := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
        name, *others = differing
        raise StateError(
            f"the saved state does not match this script: {name} is {theirs.get(name, 'absent')} "
            f"there and {ours.get(name, 'absent')} here"
            + (f"; {len(others)} more differ: {reprlib.repr(others)}" if others else "")
        )


def _check_extras(tensors: Mapping[str, Tensor], stripes: Mapping[Tensor, Stripes]) -> None:
    """Raise for an extra shaped like a shard: extras are replicated, so one would overwrite all."""
    matrices = [(tensor, each) for tensor, each in stripes.items() if tensor.ndim > 1]
    shapes = {shape for tensor, each in matrices for shape in (tensor.shape, each.shape(tensor))}
    for name, tensor in tensors.items():
        if name.startswith("extras.") and tensor.shape in shapes:
            raise StateError(
                f"{name} is shaped like a sharded weight, and state= cannot hold shards: keep "
                "averages of the weights outside it, from run.state_dict()"
            )


def _spec(tensor: Tensor, stripes: Stripes | None) -> TensorSpec:
    if stripes:
        return TensorSpec(tensor.dtype, stripes.shape(tensor), tensor.is_cpu, sharded=True)
    sharded = isinstance(tensor, DTensor) and not all(p.is_replicate() for p in tensor.placements)
    return TensorSpec(tensor.dtype, tuple(tensor.shape), tensor.is_cpu, sharded)


def _slice(tensor: Tensor, stripes: Stripes | None = None) -> Slice:
    if not isinstance(tensor, DTensor):
        return Slice(tensor.detach(), _spec(tensor, stripes).shape, (0,) * tensor.ndim, stripes)
    if any(placement.is_partial() for placement in tensor.placements):
        raise StateError("the state holds a DTensor that is yet to be reduced: redistribute it")
    (chunk,) = tensor.__create_chunk_list__()
    with torch.no_grad():
        return Slice(tensor.to_local().detach(), tuple(tensor.shape), tuple(chunk.offsets))


def _distribute(local: Tensor, pattern: Tensor | None) -> Tensor:
    """Wrap `local` as a DTensor that is sharded like `pattern`, if that is one."""
    if not isinstance(pattern, DTensor):
        return local
    spread = DTensor.from_local(
        local, pattern.device_mesh, pattern.placements, shape=pattern.shape, stride=pattern.stride()
    )
    return spread.to(local.device)  # that moved it to the mesh's, though FSDP2 may offload it


def _storage_address(tensor: Tensor) -> int:
    return _slice(tensor).tensor.untyped_storage().data_ptr()

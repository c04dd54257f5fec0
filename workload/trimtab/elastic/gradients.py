"""Sum gradients over the group in buckets, each as soon as the last backward pass has filled it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trimtab.comm.group import Group

_MIB = 1 << 20
_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 * _MIB, 25 * _MIB  # a small one gets the network going


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        sizes = [each.numel() for each in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes), requires_grad=False)
        # Fused optimizers need a gradient to be laid out like its parameter.
        self.views = [
            part.as_strided(each.shape, torch.empty_like(each, device="meta").stride())
            for each, part in zip(parameters, self.flat.split(sizes), strict=True)
        ]
        self.used = [False] * len(parameters)
        self.awaited = set(range(len(parameters)))
        self.sent = False


class Gradients:
    """From `begin` until `publish`, the gradients are this object's; the script must leave them."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._layout: list[tuple[bool, torch.dtype]] = []
        self._buckets: list[_Bucket] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._group: Group | None = None
        self._next = 0
        self._overlap = True
        self._in_pass = self._last_pass = False
        self.spoilt = False

    def begin(self, group: Group) -> None:
        if (layout := self._survey()) != self._layout:  # layers may be frozen or thawed
            self._layout = layout
            self._build()
        for parameter in self._parameters:
            parameter.grad = None
        for bucket in self._buckets:
            bucket.used = [False] * len(bucket.parameters)
            bucket.awaited, bucket.sent = set(range(len(bucket.parameters))), False
        self._group, self._next, self.spoilt = group, 0, False

    def backward(self, loss: Tensor, last: bool) -> None:
        self._in_pass, self._last_pass = True, last
        try:
            loss.backward()
        finally:
            self._in_pass = False

    def end(self) -> None:
        self._group = None

    def send_rest(self) -> list[bool]:
        """Start the remaining sums. Returns, for each parameter, whether this rank used it."""
        self.spoilt |= self._survey() != self._layout  # a layer thawed just now has no bucket
        while self._next < len(self._buckets):
            self._send_next()
        return [used for bucket in self._buckets for used in bucket.used]

    def norm(self) -> float:
        norms: list[Tensor] = []
        for bucket in self._buckets:  # tensor by tensor: one long sum in fp32 loses digits
            dtype = torch.promote_types(bucket.flat.dtype, torch.float32)
            norms += torch._foreach_norm(bucket.views, 2, dtype)
        return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0

    def publish(self, used: Sequence[bool], factor: float) -> None:
        """A parameter that no rank used gets no gradient, so that the optimizer passes it over."""
        flags = iter(used)
        for bucket in self._buckets:
            if factor != 1:
                bucket.flat.mul_(factor)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                parameter.grad = view if next(flags) else None

    def _survey(self) -> list[tuple[bool, torch.dtype]]:
        return [(each.requires_grad, each.dtype) for each in self._parameters]

    def _build(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # Gradients tend to arrive in the reverse of the order in which parameters were made.
        trained = [each for each in reversed(self._parameters) if each.requires_grad]
        self._buckets = [_Bucket(parameters) for parameters in _partition(trained)]
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient, bucket, index)
            )
            for bucket in self._buckets
            for index, parameter in enumerate(bucket.parameters)
        ]

    @torch.no_grad()
    def _on_gradient(self, bucket: _Bucket, index: int, parameter: Tensor) -> None:
        if self._group is None or parameter.grad is None:
            return
        if not self._in_pass:  # it would have no weight
            raise RuntimeError("inside `with step:`, use step.backward(loss), not loss.backward()")
        self._group.check()  # cuts the backward pass short
        if bucket.sent:
            # Reentrant checkpointing can reach a shared weight twice in one pass. Redo the step,
            # and from now on send nothing until the pass is over.
            self.spoilt, self._overlap = True, False
            return
        if parameter.grad.is_sparse:
            raise TypeError("sparse gradients are not supported: use sparse=False")
        view = bucket.views[index]
        if parameter.grad is not view:
            (view.add_ if bucket.used[index] else view.copy_)(parameter.grad)
            parameter.grad = view  # later passes accumulate here
        bucket.used[index] = True
        if self._last_pass and self._overlap:
            bucket.awaited.discard(index)
            # All ranks must send their buckets in one order.
            while self._next < len(self._buckets) and not self._buckets[self._next].awaited:
                self._send_next()

    def _send_next(self) -> None:
        assert self._group
        bucket = self._buckets[self._next]
        for parameter, view, used in zip(bucket.parameters, bucket.views, bucket.used, strict=True):
            parameter.grad = None
            if not used:
                view.zero_()
        self._group.sum(bucket.flat)
        bucket.sent = True
        self._next += 1


def _partition(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    filling: dict[torch.dtype, tuple[list[nn.Parameter], int]] = {}
    limit = _FIRST_BUCKET_BYTES
    for parameter in parameters:
        members, size = filling.pop(parameter.dtype, ([], 0))
        members.append(parameter)
        size += parameter.nbytes
        if size >= limit:
            yield members
            limit = _BUCKET_BYTES
        else:
            filling[parameter.dtype] = members, size
    yield from (members for members, _ in filling.values())

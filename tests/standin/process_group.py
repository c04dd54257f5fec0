"""`ProcessGroupNCCL`. Its public methods are torch's own bindings, which call those here."""

import enum
import functools
import os
import types
import uuid
from datetime import timedelta

import standin_native as native
import torch
import torch.distributed as dist

from tests.standin import nccl
from tests.standin.nccl import Exchange
from tests.standin.work import Comm, Progress, Work

DEFAULT_TIMEOUT = timedelta(minutes=10)
_UNDEFINED = -(2**31)
_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
_ASYNC = types.SimpleNamespace(asyncOp=True)
_registered = []  # c10d holds only the C++ half of its groups

ErrorType = getattr(torch._C._distributed_c10d, "ErrorType", None) or enum.IntEnum(
    "ErrorType", "SUCCESS TIMEOUT COMM_ERROR REMOTE_ERROR", start=0
)


class ProcessGroupNCCL(native.Backend):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self.config = types.SimpleNamespace(blocking=_UNDEFINED)
            self.group_name = ""
            self._timeout = DEFAULT_TIMEOUT

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self.options = options or self.Options()
        self._store, self._comm, self._ranks = store, None, range(size)
        if self.options.group_name:
            _registered.append(self)

    def get_error(self):
        if not (self._comm and self._comm.failure):
            return ErrorType.SUCCESS
        return ErrorType.TIMEOUT if "timing out" in self._comm.failure else ErrorType.COMM_ERROR

    def perform_nocolor_split(self, device):
        """Nothing to do: here a new group never splits from its parent."""

    def _group_start(self):
        """Nothing to do: NCCL's group is the calling thread's, and torch aborts on another."""

    _group_end = _group_start

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def _is_initialized(self):
        if not self._comm:
            return False
        with self._comm.mutex:
            return self._comm.initialized

    def _communicator(self, device):
        """Make it on first use. Until that returns, an abort finds nothing to abort."""
        if not self._comm:
            index = native.open_device(device.index).index
            if self.rank() == 0:
                nccl.check_interface()
                self._store.set("0", uuid.uuid4().hex)
            name = self._store.get("0").decode()
            nccl.check_interface()
            blocking = self.options.config.blocking
            if blocking == _UNDEFINED:
                blocking = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") != "1"
            communicator = nccl.Communicator(name, self.rank(), self.size(), index)
            try:
                self._comm = Comm(communicator, bool(blocking))
            except dist.DistBackendError:
                communicator.abort()
                raise
        if device != self._comm.stream.device:
            raise ValueError(f"the group is on {self._comm.stream.device}, not on {device}")
        return self._comm

    def _abort(self):
        if self._comm:
            self._comm.abort()

    def _shutdown(self):
        if self._comm:
            self._comm.destroy()
            self._store = None

    def _launch(self, kind, outputs, exchanges, options, peer=None):
        pair = None if peer is None else tuple(sorted({self.rank(), peer}))
        comm = self._communicator(outputs[0].device)
        comm.ready(pair or kind, pair or self._ranks)
        comm.stream.wait_stream(torch.standin.current_stream(comm.stream.device))
        comm.launch(kind, pair, exchanges)
        work = Work(Progress(comm, kind, self.options._timeout.total_seconds()), outputs)
        if not options.asyncOp:
            work.synchronize()
        return work

    def _each(self, tensor):
        return dict.fromkeys(self._ranks, _flat(tensor))

    def _parts(self, whole, part):
        if whole.dtype != part.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if whole.numel() != part.numel() * self.size():
            raise ValueError("one tensor's size must be world_size times the other's")
        return dict(enumerate(_flat(whole).view(self.size(), part.numel())))

    def _reduce_all(self, tensors, options):
        reduce = _reduction(options.reduceOp)
        exchanges = [Exchange(self._each(each), self._each(each), reduce) for each in tensors]
        return self._launch("allreduce", tensors, exchanges, options)

    def _reduce(self, tensor, options):
        receives = self._each(tensor) if self.rank() == options.rootRank else {}
        sends = {options.rootRank: _flat(tensor)}
        exchange = Exchange(sends, receives, _reduction(options.reduceOp))
        return self._launch("reduce", [tensor], [exchange], options)

    def _reduce_scatter(self, outputs, inputs, options):
        exchanges = [
            Exchange(self._parts(whole, part), self._each(part), _reduction(options.reduceOp))
            for part, whole in zip(outputs, inputs, strict=True)
        ]
        return self._launch("reduce_scatter", outputs, exchanges, options)

    def _broadcast(self, tensor, options):
        sends = self._each(tensor) if self.rank() == options.rootRank else {}
        exchange = Exchange(sends, {options.rootRank: _flat(tensor)})
        return self._launch("broadcast", [tensor], [exchange], options)

    def _gather_all(self, outputs, inputs, options):
        exchanges = [
            Exchange(self._each(part), self._parts(whole, part))
            for whole, part in zip(outputs, inputs, strict=True)
        ]
        return self._launch("allgather", outputs, exchanges, options)

    def _gather_list(self, outputs, tensor, options):
        exchange = Exchange(self._each(tensor), dict(enumerate(map(_flat, outputs))))
        return self._launch("allgather", outputs, [exchange], options)

    def _gather(self, outputs, tensor, options):
        exchange = Exchange({options.rootRank: _flat(tensor)}, dict(enumerate(map(_flat, outputs))))
        return self._launch("gather", outputs or [tensor], [exchange], options)

    def _scatter(self, tensor, inputs, options):
        exchange = Exchange(dict(enumerate(map(_flat, inputs))), {options.rootRank: _flat(tensor)})
        return self._launch("scatter", [tensor], [exchange], options)

    def _all_to_all(self, output, tensor, output_sizes, sizes, options):
        def split(whole, rows):
            _flat(whole)
            parts = native.on_host(whole).split(rows or [len(whole) // self.size()] * self.size())
            if len(parts) != self.size():
                raise RuntimeError("Number of tensor splits not equal to group size")
            return {peer: part.view(-1) for peer, part in enumerate(parts) if part.numel()}

        exchange = Exchange(split(tensor, sizes), split(output, output_sizes))
        return self._launch("alltoall", [output], [exchange], options)

    def _send(self, tensor, peer):
        return self._launch("p2p", [tensor], [Exchange({peer: _flat(tensor)}, {})], _ASYNC, peer)

    def _recv(self, tensor, peer):
        return self._launch("p2p", [tensor], [Exchange({}, {peer: _flat(tensor)})], _ASYNC, peer)

    def _barrier(self, options):
        guess = self._comm.native.device if self._comm else torch.standin.current_device()
        device = torch.device("standin", (options.device_ids or [guess])[0])
        work = self._reduce_all([torch.zeros(1, device=device)], dist.AllreduceOptions())
        work.is_barrier = True
        return work


def _flat(tensor):
    """Check a tensor as torch does, and return its memory."""
    if tensor.device.type != "standin" or tensor.is_sparse:
        raise ValueError("Tensors must be CUDA and dense")
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}"
        )
    return native.on_host(tensor).as_strided([tensor.numel()], [1])


def _reduction(op):
    ops = dist.ReduceOp
    if op == ops.AVG:
        return lambda terms: functools.reduce(torch.add, terms) / len(terms)
    if op == ops.PREMUL_SUM:
        factor = float(op.__getstate__()[1])
        return lambda terms: functools.reduce(torch.add, [term * factor for term in terms])
    for known, function in [
        (ops.SUM, torch.add),
        (ops.PRODUCT, torch.mul),
        (ops.MIN, torch.minimum),
        (ops.MAX, torch.maximum),
    ]:
        if op == known:
            return functools.partial(functools.reduce, function)
    raise ValueError("Cannot use a bitwise ReduceOp with NCCL")

"""Each strictness of the stand-in NCCL can trip, and torch's parallelisms work over it."""

import copy
import itertools
import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.standin import ranks
from tests.standin.ranks import device, rank

pytestmark = pytest.mark.slow
_names = itertools.count()
_MOMENT = 0.1  # for what must not happen


def test_collectives_are_as_strict_as_nccl():
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_NONBLOCKING_TIMEOUT": "1"}
    assert ranks.launch(2, _check_all, process_group="gloo", env=env) == [0, 0]


def test_aborting_a_blocking_communicator_under_a_thread_is_fatal():
    assert ranks.launch(2, _abort_under_a_thread, process_group="gloo") == [-signal.SIGABRT, 0]


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,standin:nccl", None])
def test_torchs_parallelisms_match_one_process(backend):
    assert ranks.launch(2, _train, backend, process_group=False) == [0, 0]


def _group(blocking=1, on=None, seconds=60, warm=True):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking, options._timeout = blocking, timedelta(seconds=seconds)
    store = dist.PrefixStore(f"{next(_names)}", dist.distributed_c10d._get_default_store())
    group = dist.ProcessGroupNCCL(store, rank(), 2, options)
    group.eager_connect_single_device(on or device())
    if warm:
        assert _sum(group, 10, on) == [20] * 4
    return group


def _sum(group, value, on=None):
    values = torch.full([4], float(value), device=on or device())
    group.allreduce([values]).wait()
    return values.tolist()


def _start(group):
    return group.allreduce([torch.ones(4, device=device())])


def _thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join(_MOMENT)
    return thread


def _check_all():
    torch.standin.set_device(device())
    for check in (_order, _abort_waits, _stale_bytes, _lost_peer, _set_up, _memory, _nonblocking):
        check()
        dist.barrier()


def _order():
    groups = [_group(), _group()]
    with pytest.raises(ValueError, match="CUDA and dense"):
        groups[0].allreduce([torch.ones(1)])
    with pytest.raises(TypeError, match="not supported"):
        groups[0].allreduce([torch.ones(1, dtype=torch.int16, device=device())])
    end = torch.standin.hang()
    work = _start(groups[0])
    work.wait()
    time.sleep(_MOMENT)
    assert not work.is_completed()
    end()
    assert work.result()[0].tolist() == [2] * 4

    works = [_start(group) for group in (groups[::-1] if rank() else groups)]
    time.sleep(_MOMENT)
    assert not any(work.is_completed() for work in works)
    dist.barrier()
    for thread in [_thread(group.abort) for group in groups]:
        thread.join()


def _abort_waits():
    outer, inner = _group(), _group()
    if rank() == 0:
        work = _start(inner)
        outer._group_start()
        aborting = _thread(outer.abort)
        assert aborting.is_alive()
        inner.abort()
        aborting.join()
        outer._group_end()
        assert work.is_completed()
        work.wait()
        assert work.result()[0].tolist() == [1] * 4
        with pytest.raises(dist.DistBackendError, match="was aborted"):
            _start(inner)


def _stale_bytes():
    for outcome, first, second in [
        ("untouched", [1] * 4, [3] * 4),
        ("missing", [1] * 4, [3] * 4),
        ("replay", [20] * 4, [20] * 4),
        ("head", [2, 2, 1, 1], [3] * 4),
        ("tail", [1, 1, 2, 2], [3] * 4),
    ]:
        group = _group()
        with mock.patch.dict(os.environ, STANDIN_PEER_ABORT=outcome):
            if rank():
                torch.standin.tear_collective()
                _start(group)
            else:
                assert [_sum(group, 1), _sum(group, 3)] == [first, second]
            group.abort()


def _lost_peer():
    for transport, message in [("nvlink", "operation timeout"), ("sockets", "ncclRemoteError")]:
        group = _group()
        group._set_default_timeout(timedelta(seconds=0.2 if transport == "nvlink" else 60))
        with mock.patch.dict(os.environ, STANDIN_TRANSPORT=transport):
            if rank() == 0:
                work = _start(group)
                while not work.is_completed():
                    time.sleep(0.01)
                with pytest.raises(dist.DistBackendError, match=message):
                    work.wait()
            group.abort()


def _set_up():
    shared = torch.device("standin:0")
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        _group(on=shared)
    with mock.patch.dict(os.environ, NCCL_HOSTID=str(rank())):
        _group(on=shared).shutdown()
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="nothing"):
        if rank():
            next(_names)
        else:
            with pytest.raises(dist.DistBackendError, match="no socket interface"):
                _group()


def _memory():
    gpu = torch.standin
    gpu.empty_cache()
    free = gpu.mem_get_info()[0]
    group = _group(warm=False)
    left = gpu.mem_get_info()[0]
    assert left < free
    torch.empty(left - 1024, dtype=torch.uint8, device=device())  # freed, but cached
    with pytest.raises(dist.DistBackendError, match="out of memory"):
        _start(group)
    dist.barrier()
    group.abort()
    gpu.empty_cache()
    assert gpu.mem_get_info()[0] >= free


def _nonblocking():
    group = _group(blocking=0)
    assert group._is_initialized()
    if rank() == 0:  # Alone, both in a set-up and in a first broadcast.
        lonely, errors = _group(blocking=0, warm=False), []
        assert not lonely._is_initialized()

        def fail(call, *arguments):
            with pytest.raises(dist.DistBackendError, match="NCCL timeout") as error:
                call(*arguments)
            errors.append(error)

        values = torch.ones(1, device=device())
        threads = [_thread(fail, _start, lonely), _thread(fail, group.broadcast, [values])]
        threads.append(_thread(lonely.abort))
        group.abort()
        assert all(thread.is_alive() for thread in threads)
        for thread in threads:
            thread.join()
        assert len(errors) == 2


def _abort_under_a_thread():
    group = _group(warm=False)
    if rank() == 0:
        _thread(_start, group)
        while not group._comm._inside:
            time.sleep(0.01)
        group.abort()


def _train(backend):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, parallel

    torch.standin.set_device(device())
    dist.init_process_group(backend)
    mesh = dist.init_device_mesh("standin", (2,))
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)).to(device())
    inputs = torch.randn(2, 5, 4, device=device())
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    runs = [
        (nn.parallel.DistributedDataParallel(copy.deepcopy(plain), [rank()]), inputs[rank()]),
        (fully_shard(copy.deepcopy(plain), mesh=mesh), inputs[rank()]),
        (parallel.parallelize_module(copy.deepcopy(plain), mesh, plan), inputs),
    ]
    for model, batch in [(plain, inputs), *runs]:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        torch.testing.assert_close(weights, list(plain.parameters()))

    group, names = dist.new_group([0, 1]), [None, None]
    dist.all_gather_object(names, rank(), group)
    assert names == [0, 1]
    sent, received = torch.arange(2, device=device()) + 2 * rank(), inputs.new_empty(2).long()
    dist.all_to_all_single(received, sent, group=group)
    assert received.tolist() == [rank(), rank() + 2]
    (dist.recv if rank() else dist.send)(sent, 1 - rank())
    assert sent.tolist() == [0, 1]
    dist.barrier()
    dist.destroy_process_group()

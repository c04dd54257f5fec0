"""Real ranks on stand-in GPUs, forked from a server of their own that has only imported."""

import gc
import multiprocessing
import os
import time
from multiprocessing import forkserver
from unittest import mock

import torch
import torch.distributed as dist

from tests import standin

# `multiprocessing`'s own server is `tests.ranks`'s, and must stay without a GPU.
_server = forkserver.ForkServer()
_server.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "trimtab.loops.managed.run", "pytest"]
)
_context = multiprocessing.get_context("forkserver")


def launch(world, function, *arguments, process_group=True, devices=None, seconds=60, env=None):
    """Return the ranks' exit codes. A rank that outlasts `seconds` is killed, and gives None.

    Each rank sees `devices` GPUs, by default one for each rank. With `process_group`, which may be
    the name of a backend, it makes its own GPU the current one and joins the default group.
    Without, it has opened no GPU.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    switch = standin.environment(devices or world)
    variables = switch | {
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        **(env or {}),
    }
    shared = variables, process_group, function, arguments
    ranks = [_context.Process(target=_main, args=(rank, *shared)) for rank in range(world)]
    try:
        with (
            mock.patch.dict(os.environ, switch),
            mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
        ):
            for process in ranks:
                process.start()
        deadline = time.monotonic() + seconds
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()


def rank():
    return int(os.environ.get("RANK", 0))


def device():
    """Return this rank's GPU."""
    return torch.device("standin", rank() % torch.standin.device_count())


def _main(rank, variables, process_group, function, arguments):
    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if process_group:
        torch.standin.set_device(device())
        dist.init_process_group("cpu:gloo,standin:nccl" if process_group is True else process_group)
    function(*arguments)

"""Real ranks with torchrun's environment, forked from a server that has done nothing but import."""

import gc
import multiprocessing
import os

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "trimtab.loops.managed.run", "pytest", "tests.parallel.models"]
)


def launch(world, function, *arguments, process_group=True):
    """Returns the ranks' exit codes."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = world, store.port, process_group, function, arguments
    ranks = [_context.Process(target=_main, args=(rank, *shared)) for rank in range(world)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()


def rank():
    return int(os.environ.get("RANK", 0))


def _main(rank, world, port, process_group, function, arguments):
    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        TORCHELASTIC_RESTART_COUNT="0",
        GLOO_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    if process_group:
        dist.init_process_group("gloo")
    function(*arguments)

"""Ranks on the GPUs that there are, with torchrun's environment."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal

import torch._dynamo  # noqa: F401  (every optimizer imports it, so once for all ranks)
import torch.distributed as dist

from tests.loops.elastic import recipe
from trimtab import devices


def launch(world, function, *arguments):
    """Call `function(device, *arguments)` on each rank. The first to fail ends the rest."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared, context = (world, store.port, function, arguments), multiprocessing.get_context("fork")
    ranks = [context.Process(target=_main, args=(rank, *shared)) for rank in range(world)]
    for process in ranks:
        process.start()
    try:
        while running := [process.sentinel for process in ranks if process.exitcode is None]:
            assert not any(process.exitcode for process in ranks), "a rank failed"
            multiprocessing.connection.wait(running, timeout=1)
        assert [process.exitcode for process in ranks] == [0] * world
    except KeyboardInterrupt:  # the time is up
        for process in filter(multiprocessing.Process.is_alive, ranks):
            os.kill(process.pid, signal.SIGUSR2)
            process.join(0.5)
        raise
    finally:
        for process in ranks:
            process.kill()


def _main(rank, world, port, function, arguments):
    faulthandler.register(signal.SIGUSR2, chain=True)  # print where it hangs, and end
    gc.freeze()  # a collection would copy every page that the fork shares
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(rank % len(devices.gpus())),
        LOCAL_WORLD_SIZE=str(world),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    function(recipe.pick_gpu(), *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()

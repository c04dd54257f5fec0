"""Real gloo ranks, forked from one server that has imported torch and done nothing else."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "trimtab.managed.run", "pytest"])


def launch(world, function, *arguments):
    """Returns the ranks' exit codes."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_main, args=(rank, world, folder, function, arguments))
            for rank in range(world)
        ]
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


def _main(rank, world, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    function(*arguments)

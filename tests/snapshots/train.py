"""A job in any layout, with faults: `train.py LAYOUT STEPS [RANK:STEP:PLACE:ACTION]...`.

Faults strike once each, in their order. The file `steps` gets the number of each step that begins.
"""

import os
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import torch.distributed as dist

from tests.loops.managed import layouts
from trimtab.pod import ipc
from trimtab.snapshots.index import Layout
from trimtab.snapshots.reading import Snapshot

layout, steps, *faults = sys.argv[1:]
ended = None  # the latest step


def agent():
    with ipc.connect() as connection:
        return struct.unpack(
            "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )[0]


def lose_nodes(*ranks):
    for rank in ranks:
        os.kill(int(Path(f"agent-{rank}").read_text()), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def reach(step, place):
    global ended
    ended = step if place == "end" else ended
    rank, struck = dist.get_rank(), len(list(Path().glob("struck-*")))
    if struck == len(faults) or not faults[struck].startswith(f"{rank}:{step}:{place}:"):
        return
    Path(f"struck-{struck}").touch()
    match faults[struck].rpartition(":")[2]:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            time.sleep(600)
        case "node":
            lose_nodes(rank)
        case "pair":  # its mirror first, so that the operator finds both gone
            lose_nodes((rank + 1) % dist.get_world_size(), rank)
        case "drain":
            os.kill(agent(), signal.SIGTERM)
            time.sleep(0.5)


def begin(step):
    if dist.get_rank() == 0:
        with open("steps", "a") as file:
            print(step, file=file)


def before(owner, name, hook):
    original = getattr(owner, name)
    setattr(owner, name, lambda self, *rest: hook(self) or original(self, *rest))


def main():
    dist.init_process_group("gloo")
    Path(f"agent-{dist.get_rank()}").write_text(str(agent()))
    # The slot is overwritten by then, and not yet sealed. It is the snapshot after that step.
    before(Layout, "write_index", lambda _: reach(ended, "copy"))
    before(Snapshot, "read_into", lambda snapshot: reach(snapshot.step, "load"))
    layouts.train(layout, int(steps), reach, begin)
    dist.barrier()


if __name__ == "__main__":
    main()

"""A stand-in GPU and NCCL, as strict as the real ones, for machines that have neither.

`environment` switches it on for a process tree, and `ranks.launch` runs a function on ranks that
have it. There the device type is "standin", `torch.standin` is the like of `torch.cuda`, and the
"nccl" backend works. The product knows nothing of it. Its timings mean nothing.

`csrc` is the device, `device` its Python module, and `build` and `install` load them. `nccl` is
NCCL over `links`; `work` and `process_group` are torch's layers on top.

The device, after the CUDA runtime's manual and torch's `c10/cuda` and `torch/cuda`:

- It refuses CPU tensors, but for scalars, indices and copies. It has its own generators.
- Each thread has a current device. Leaving a stream's context opens the previous one. Importing
  opens none (see `torch.standin.opened`), and a fork of a process that has opened one can use none.
- Memory is finite (`set_total_memory`), and starts as NaN. torch keeps what is freed until
  `empty_cache`, which waits for the device. NCCL cannot use that cache.
- torch's pinned blocks are powers of two, and are never freed (`CachingHostAllocator.h`). See
  `pinned_bytes`.
- A non-blocking copy to or from pinned memory happens only once something waits for it or polls it.
- Computation runs on the calling thread, which blocks until the collectives that its stream waits
  for have ended. It runs on past `hang` and `_sleep`; events, reads and collectives do not.

NCCL, after its release 2.28.9 and torch's `ProcessGroupNCCL.cpp` and `NCCLUtils.cpp`:

- Tensors are dense, on the device, and of NCCL's types. A collective returns at once and runs after
  the work on the caller's stream. `wait` only orders streams (`WorkNCCL::wait`).
- A process's kernels run in launch order across communicators, so ranks that differ in that order
  deadlock (NCCL's manual, "Using multiple NCCL communicators concurrently").
- A dead or stopped peer raises nothing, as over NVLink. With `STANDIN_TRANSPORT=sockets` a dead one
  is a remote error. The watchdog notes errors and timeouts, and ends the process unless
  `TORCH_NCCL_ASYNC_ERROR_HANDLING` is 0.
- An abort raises its flag and then waits for the whole device (`init.cc`), holding the
  communicator's mutex (`NCCLComm::abort`). `_group_start` does not help (`group.cc`).
  `is_completed` waits for that mutex with the GIL (`init.cpp`); after 5 s of that the process dies.
- An aborted kernel ends with no error and wrong output, and may so end its peers' kernels and all
  later ones (`prims_simple.h`). `STANDIN_PEER_ABORT`, read at each use, says what the peers get:
  "hang", the default; "untouched" output; "missing", zeros for each term that did not come;
  "replay", the bytes of the last collective of that kind and size; or "head" or "tail", only that
  half of a term that was under way (see `tear_collective`).
- Set-up, and the first collective of each kind or pair of peers, take device memory and block the
  host until the peers come (`init.cc`, `group.cc`). Only an abort or a shutdown frees the memory.
- A blocking communicator cannot be aborted during its set-up: nothing happens (`initNCCLComm`).
  Aborting it while a thread connects kills the process, where NCCL would use freed memory.
- A non-blocking one returns from set-up at once, and counts as initialized only after a collective.
  That collective waits for the set-up with the mutex held (`getNcclComm`), and then for its
  connection without. Neither wait is ended by an abort, only by `TORCH_NCCL_NONBLOCKING_TIMEOUT`.
- A wrong `NCCL_SOCKET_IFNAME` fails the set-up (`bootstrap.cc`). So do two ranks on one device,
  unless their `NCCL_HOSTID` differs (`init.cc`).

It does not model: races between computation on two streams, or a missing `record_stream`;
fragmentation, a context's own memory, or memory shared between processes; CUDA's rounding, random
numbers, graphs, lazy loading or `torch.compile`; sparse tensors; NCCL's rings, splits and grouped
launches; or torch's heartbeat monitor. Libraries that ask for "cuda" by name do not find it.
"""

import os
from pathlib import Path

from tests.standin import build

if "STANDIN_DEVICES" in os.environ:
    import torch  # noqa: F401  (first, since it imports this package's modules)


def environment(devices=1, memory=4 << 30) -> dict[str, str]:
    """Return the variables that give each process `devices` GPUs of `memory` bytes.

    The first call on a machine compiles for about a minute.
    """
    paths = [build.site(), Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "STANDIN_DEVICES": str(devices),
        "STANDIN_MEMORY": str(memory),
    }

"""How an attempt ended: whether every rank trained to its end, and if not, the first cause.

These run in the agent's process, and `Attempt` uses all but the last.

- `failures`: builds a `Failure` from an exception, an exit code or a signal
- `gpu_errors`: tells `failures` which errors of CUDA, HIP and NCCL are the device's
- `scripts`: every Python process of the attempt, and which of them are ranks
- `groups`: whether the process groups that they formed are the job's
- `wrapper`: how far a wrapper has got, and whether its exit with 0 can be believed
- `lingering`: ends processes that outlive their scripts
- `oom`: tells `Supervisor` which SIGKILLs came from the kernel's OOM killer
"""

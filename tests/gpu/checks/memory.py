"""Elastic jobs under `trimtab run` leak nothing as they regroup, and outlive a lack of memory."""

from tests.loops.elastic.jobs import Job
from tests.loops.elastic.scenario import Fault, Scenario

REGROUPS = 20
# In all. Each is less than a leak of one communicator, or one model, in every regroup would take.
GROWTH = {"device_bytes": 64 << 20, "tensor_bytes": 32 << 10, "threads": 8, "files": 8}
SHARDED = {"processesPerNode": 2, "tensorParallel": {"size": 2}}
NO_RETRY = {"maxRetries": 0}
SHORT_OF_MEMORY = Scenario(4, (Fault("forward", 2, 1, "limit memory"),), gpu=True)


def test_twenty_regroups(tmp_path):
    """The same two processes abort two communicators in the middle of each step's first pass."""
    faults = tuple(Fault("forward", 1 + each, each % 2, "miss") for each in range(REGROUPS))
    with Job(tmp_path, Scenario(1 + REGROUPS, faults, gpu=True), **SHARDED) as job:
        job.succeed()
    for rank in range(2):
        held = [entry for entry in job.journal("resources") if entry["rank"] == rank]
        assert len({entry["pid"] for entry in held}) == 1
        assert len({entry["plan"] for entry in held}) == 1 + REGROUPS
        for name, allowed in GROWTH.items():
            series = [entry[name] for entry in held]
            print(f"rank {rank}, {name}: {series}")
            assert max(series[-3:]) - max(series[1:4]) < allowed, name


def micro_batch_sizes(job, rank):
    return [entry["largest"] for entry in job.journal("samples") if entry["rank"] == rank]


def test_out_of_memory(tmp_path):
    """The allocator's own error. The worker halves its micro-batches, and the group goes on."""
    with Job(tmp_path, SHORT_OF_MEMORY, processesPerNode=2, remediation=NO_RETRY) as job:
        job.succeed()
    assert micro_batch_sizes(job, 1) == [2, 2, 1, 1]
    assert len({entry["plan"] for entry in job.journal("commit")}) == 1


def test_out_of_memory_with_tensor_parallelism(tmp_path):
    """The peer waits inside a pass, and only an abort frees it. The new group costs no retry."""
    with Job(tmp_path, SHORT_OF_MEMORY, remediation=NO_RETRY, **SHARDED) as job:
        status = job.succeed()
    assert micro_batch_sizes(job, 0) == micro_batch_sizes(job, 1) == [2, 2, 1, 1]
    assert [each.reason for each in status.decisions if each.action == "Reshard"] == ["StepRedone"]
    assert len(job.journal("start")) == 2

"""The environment variables through which a Plan reaches a script: torchrun's."""

from __future__ import annotations

import os

from trimtab.agent.command import Program
from trimtab.agent.messages import LATE_VARIABLE, PLAN_VARIABLE, SOCKET_VARIABLE, Start
from trimtab.protocol import CONFIG_VARIABLE, WIDTH_VARIABLE, AgentConfig, decode


def read_config() -> AgentConfig:
    return decode(os.environ[CONFIG_VARIABLE], AgentConfig)


def export_width(config: AgentConfig) -> None:
    """Workers must agree with their Plans, so the spec overrules what the pod inherited."""
    os.environ.pop(WIDTH_VARIABLE, None)
    if config.width:
        os.environ[WIDTH_VARIABLE] = str(config.width)


def for_launcher(program: Program) -> dict[str, str]:
    """torch reads these as it is imported, which a warm launcher does before it has workers."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1"}
    if program.processes > 1 and not program.wrapper:
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults | dict(os.environ)


def for_worker(
    program: Program, start: Start, local_rank: int, job: str, hosted_store: bool
) -> dict[str, str]:
    rank = start.node_rank * program.processes + local_rank
    values = _for_pod(program, start) | {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": program.role,
        "ROLE_WORLD_SIZE": len(start.plan.pods) * program.processes,
        "TORCHELASTIC_RUN_ID": job,
        "TORCHELASTIC_RESTART_COUNT": start.plan.restarts,
        "TORCHELASTIC_MAX_RESTARTS": 2**31 - 1,  # the operator decides when to give up
        "TORCHELASTIC_USE_AGENT_STORE": hosted_store,
        "TORCHELASTIC_ERROR_FILE": f"{os.environ[SOCKET_VARIABLE]}-error-{local_rank}.json",
    }
    if start.plan.group:
        values[LATE_VARIABLE] = 1
    return {name: str(value) for name, value in values.items()}


def for_wrapper(program: Program, start: Start, job: str) -> dict[str, str]:
    values = _for_pod(program, start) | {
        "NODE_RANK": start.node_rank,
        "PET_NNODES": len(start.plan.pods),
        "PET_NPROC_PER_NODE": program.processes,
        "PET_NODE_RANK": start.node_rank,
        "PET_MASTER_ADDR": start.plan.store_host,
        "PET_MASTER_PORT": start.plan.store_port,
    }
    if program.processes == 1:  # then `sh -c "python train.py"` needs no launcher
        values |= for_worker(program, start, 0, job, hosted_store=False)
    return {name: str(value) for name, value in values.items()}


def _for_pod(program: Program, start: Start) -> dict[str, object]:
    return {
        PLAN_VARIABLE: start.plan.number,
        "WORLD_SIZE": len(start.plan.pods) * program.processes,
        "LOCAL_WORLD_SIZE": program.processes,
        "GROUP_RANK": start.node_rank,
        "GROUP_WORLD_SIZE": len(start.plan.pods),
        "MASTER_ADDR": start.plan.store_host,
        "MASTER_PORT": start.plan.store_port,
    }

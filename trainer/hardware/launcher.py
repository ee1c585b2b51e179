"""Reads the place that torchrun, srun or submitit has given this process. Imports no torch."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store_file: str | None = None  # where ranks that we started meet


def given_place() -> Place | None:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), *local)
    if "SUBMITIT_LOCAL_GLOBALID" in env:
        rank, size = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        return Place(rank, size, rank, size)
    # A batch script has SLURM_PROCID too, but no step: there srun has started no other ranks.
    in_step = "SLURM_STEP_NUM_TASKS" in env or "MASTER_ADDR" in env or int(env.get("SLURM_STEP_ID", 2**31)) < 2**31
    if "SLURM_PROCID" in env and in_step:
        size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
        per_node = re.match(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE") or "1")
        local = int(env.get("SLURM_LOCALID", 0)), int(per_node[0]) if per_node else 1
        return Place(int(env["SLURM_PROCID"]), size, *local)
    return None


def meeting_point() -> tuple[str, int]:
    """The host and port of rank 0."""
    env = os.environ
    nodes = None if "SUBMITIT_LOCAL_JOB_ID" in env else env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    host = env.get("MASTER_ADDR") or (first_host(nodes) if nodes else "127.0.0.1")
    job = int(env.get("SUBMITIT_LOCAL_JOB_ID") or env.get("SLURM_JOB_ID") or 0)
    # Below Linux's range of ephemeral ports.
    return host, int(env.get("MASTER_PORT") or 15000 + (job * 16 + int(env.get("SLURM_STEP_ID", 0))) % 17000)


def first_host(node_list: str) -> str:
    """'gpu[03-05,09],cpu1' gives 'gpu03'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def submitit_job() -> str | None:
    """The id of the submitit job that we run in, which stays the same when it is requeued."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    return os.environ.get("SUBMITIT_LOCAL_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""Reads the rank that torchrun, srun or submitit has given this process. Imports no torch."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A process's rank: among all ranks of the run, and among those on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    store_file: str | None = None  # the rendezvous of ranks that we have started


def launcher_rank() -> RankInfo | None:
    """Returns the rank that a launcher has given this process, or None if none has started it."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), *local)
    if "SUBMITIT_LOCAL_GLOBALID" in env:
        rank, size = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["SUBMITIT_LOCAL_NTASKS"])
        return RankInfo(rank, size, rank, size)
    if "SLURM_PROCID" in env and _is_srun_task():
        size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
        per_node = re.match(r"\d+", env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE") or "1")
        local = int(env.get("SLURM_LOCALID", 0)), int(per_node[0]) if per_node else 1
        return RankInfo(int(env["SLURM_PROCID"]), size, *local)
    return None


def _is_srun_task() -> bool:
    """Batch scripts and interactive shells have Slurm's variables too, but nobody starts their other ranks."""
    env = os.environ
    if "SLURM_PTY_PORT" in env and env["SLURM_PROCID"] == "0":
        # An srun typed into `srun --pty bash` hands this variable down. But its tasks are in Slurm's process group,
        # whereas a shell gives each of its commands a new one.
        try:
            return os.getpgid(int(env["SLURM_TASK_PID"])) == os.getpgrp()
        except (KeyError, OSError):
            return False
    has_step = "SLURM_STEP_NUM_TASKS" in env or int(env.get("SLURM_STEP_ID", 2**31)) < 2**31
    is_set_by_hand = "MASTER_ADDR" in env and "SLURM_TASK_PID" not in env
    return has_step or is_set_by_hand


def slurm_gave_gpus() -> bool:
    """Whether we run in a Slurm job that has asked for GPUs."""
    has_ids = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    counts = [os.environ.get(f"SLURM_GPUS{suffix}", "") for suffix in ("", "_ON_NODE", "_PER_NODE", "_PER_TASK")]
    return bool(has_ids) or any(count.rpartition(":")[2] not in ("", "0") for count in counts)  # "2" or "a100:2"


def master_address() -> tuple[str, int]:
    """Returns the host and port of rank 0."""
    env = os.environ
    nodes = None if "SUBMITIT_LOCAL_JOB_ID" in env else env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    host = env.get("MASTER_ADDR") or (first_host(nodes) if nodes else "127.0.0.1")
    job = int(env.get("SUBMITIT_LOCAL_JOB_ID") or env.get("SLURM_JOB_ID") or 0)
    # Below Linux's range of ephemeral ports.
    return host, int(env.get("MASTER_PORT") or 15000 + (job * 16 + int(env.get("SLURM_STEP_ID", 0))) % 17000)


def first_host(node_list: str) -> str:
    """Returns the first host of a Slurm node list: 'gpu03' for 'gpu[03-05,09],cpu1'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def submitit_job() -> str | None:
    """Returns the id of the submitit job that we run in, which stays the same when it is requeued."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    return os.environ.get("SUBMITIT_LOCAL_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores(rank_info: RankInfo, at_most: int = 2**16) -> int:
    """This rank's share of the machine's cores, or of `at_most` of them. Slurm may have shared them out already."""
    is_bound = rank_info.store_file is None and usable_cores() < (os.cpu_count() or 1) and "SLURM_PROCID" in os.environ
    return max(1, min(at_most, usable_cores()) // (1 if is_bound else rank_info.local_world_size))

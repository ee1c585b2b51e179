"""The ranks of a run: this process alone, one of a launcher's ranks, or the parent of ranks of its own."""

import contextlib
import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from trainer.errors import RunError, UsageError
from trainer.launch.job import Job, Outcome
from trainer.launch.slurm import requeue_if_preempted
from trainer.parallel.launcher import RankInfo, launcher_rank
from trainer.plan.run import plan_batch
from trainer.storage.run_folder import RunFolder
from trainer.tracking.console import say

_MAX_PROCESSES = 256


def run_ranks(job: Job) -> Outcome:
    """Runs the job on the ranks that its config and the launcher call for, and returns how it went."""
    rank_info, hardware = launcher_rank(), job.config.hardware
    if job.config.dry_run:
        return _plan(job, rank_info)
    if rank_info is None and hardware.needs_launcher:
        raise UsageError(
            f"hardware={job.config.choices['hardware']} joins the ranks of a launcher, and found none. Run it under "
            "srun, or: torchrun --nnodes N --nproc-per-node K --rdzv-endpoint HOST:PORT --rdzv-backend c10d train.py"
        )
    if rank_info is not None and rank_info.world_size > 1:
        if hardware.processes not in (1, "auto", rank_info.local_world_size):
            job = job.noting(
                f"the launcher's {rank_info.world_size} ranks are used, not hardware.processes={hardware.processes}"
            )
        processes = 1
    else:
        processes = _count_gpus() if hardware.processes == "auto" else hardware.processes
    rank_info = rank_info or RankInfo()
    if processes > _MAX_PROCESSES:
        raise UsageError(f"hardware.processes={processes} is not valid: a machine may have up to {_MAX_PROCESSES}.")
    if job.start.resume is None:
        plan_batch(job.config, max(processes, rank_info.world_size))  # a mistake here need not wait for torch

    if processes > 1:
        from trainer.launch.spawn import run_local_ranks

        outcome = run_local_ranks(job, processes)
    else:
        outcome = _run_here(job, rank_info)
    if outcome.folder is not None and job.config.wandb.mode != "disabled" and "WANDB_RUN_ID" in os.environ:
        os.environ["TRAINER_USED_WANDB_RUN_ID"] = os.environ["WANDB_RUN_ID"]  # a script's next run is another
    if rank_info.rank == 0:
        if outcome.status == "failed" and outcome.folder is not None:
            record_failure(outcome.folder, outcome)
        requeue_if_preempted(job, outcome)
    return outcome


def _plan(job: Job, rank_info: RankInfo | None) -> Outcome:
    """Under a launcher, its first rank plans for all."""
    if rank_info is not None and rank_info.rank > 0:
        return Outcome("planned", summary={"status": "planned"})
    processes = job.config.hardware.processes
    if rank_info is not None and rank_info.world_size > 1:
        world_size = rank_info.world_size
    else:
        nodes = HydraConfig.get().launcher.get("nodes") if HydraConfig.initialized() else None  # Slurm's
        world_size = (_count_gpus() if processes == "auto" else processes) * int(nodes or 1)
        if world_size == 1 and (processes == "auto" or job.config.hardware.needs_launcher):
            job = job.noting("this plan is for one rank; hardware.processes=N gives that for N")
    if job.start.resume is None:
        plan_batch(job.config, world_size)
    from trainer.launch.dry_run import dry_run

    return dry_run(job, world_size)


def _run_here(job: Job, rank_info: RankInfo) -> Outcome:
    from trainer.launch.rank import run_rank

    outcome = run_rank(job, rank_info, job.new_stop())
    outcome.trained_here = True
    return outcome


def record_failure(path: Path, outcome: Outcome, overrides: list[str] | None = None) -> None:
    """Leaves the error in the run's folder, also where the rank that wrote there is gone."""
    with contextlib.suppress(UsageError, RunError, OSError), RunFolder(path).lock() as folder:
        if overrides is not None:
            folder.write_overrides(overrides)
        outcome.summary = {"step": 0, **folder.summary(), "status": "failed", "error": outcome.error}
        folder.write_summary(outcome.summary)
        folder.write_error(outcome.report or outcome.error)


def show_error(outcome: Outcome) -> None:
    if outcome.report:
        say(outcome.report + (f"\nRun folder: {outcome.folder}" if outcome.folder else ""), error=True)


def _count_gpus() -> int:
    import torch

    return max(1, torch.cuda.device_count())

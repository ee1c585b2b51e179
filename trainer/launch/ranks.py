"""The ranks of a run: this process alone, one of a launcher's ranks, or the parent of ranks of its own."""

import contextlib
import sys
from pathlib import Path

from trainer.config.plan import plan_batch
from trainer.errors import RunError, UsageError
from trainer.files import read_file
from trainer.hardware.allocator import resting_collector
from trainer.hardware.launcher import Place, given_place
from trainer.launch.job import Job, Outcome
from trainer.launch.requeue import requeue_if_preempted
from trainer.tracking.console import say
from trainer.tracking.folder import RunFolder
from trainer.tracking.wandb import head_start


def run_ranks(job: Job) -> Outcome:
    """Runs the job on the ranks that its config and the launcher call for, and returns how it went."""
    place, hardware = given_place(), job.config.hardware
    if place is None and hardware.needs_launcher:
        raise UsageError(
            f"hardware={job.config.choices['hardware']} joins the ranks of a launcher, and found none. Run it under "
            "srun, or: torchrun --nnodes N --nproc-per-node K --rdzv-endpoint HOST:PORT --rdzv-backend c10d train.py"
        )
    if place is not None and place.size > 1:
        if hardware.processes not in (1, "auto", place.local_size):
            job = job.noting(f"the launcher's {place.size} ranks are used, not hardware.processes={hardware.processes}")
        processes = 1
    else:
        processes = _count_gpus() if hardware.processes == "auto" else hardware.processes
    place = place or Place()
    if job.start.source is None:
        plan_batch(job.config, max(processes, place.size))  # a mistake here need not wait for torch

    if processes > 1:
        from trainer.launch.local_ranks import run_local_ranks

        outcome = run_local_ranks(job, processes)
    else:
        outcome = _run_here(job, place)
    if place.rank == 0:
        if outcome.status == "failed" and outcome.folder is not None:
            record_failure(outcome.folder, outcome)
        requeue_if_preempted(job, outcome)
    return outcome


def _run_here(job: Job, place: Place) -> Outcome:
    has_idle_cores = "torch" not in sys.modules  # its import takes seconds, on one core
    is_recorded = place.rank == 0 and not job.config.dry_run
    with head_start(job.config.wandb.mode) if has_idle_cores and is_recorded else contextlib.nullcontext():
        with resting_collector():
            from trainer.launch.rank import run_rank

        outcome = run_rank(job, place, job.new_stop())
    outcome.trained_here = True
    return outcome


def record_failure(path: Path, outcome: Outcome, overrides: list[str] | None = None) -> None:
    """Leaves the error in the run's folder, also where the rank that wrote there is gone."""
    with contextlib.suppress(UsageError, RunError, OSError), contextlib.closing(RunFolder(path)) as folder:
        if overrides is not None:
            folder.write("overrides.yaml", overrides)
        outcome.summary = {
            "step": 0,
            **(read_file(path / "summary.json") or {}),
            "status": "failed",
            "error": outcome.error,
        }
        folder.write("summary.json", outcome.summary)
        (path / "error.txt").write_text((outcome.report or outcome.error) + "\n", encoding="utf-8")


def show_error(outcome: Outcome) -> None:
    if outcome.report:
        say(outcome.report + (f"\nRun folder: {outcome.folder}" if outcome.folder else ""), error=True)


def _count_gpus() -> int:
    from trainer.launch.fork_server import start_server

    start_server()  # so that its import of torch does not come after ours
    with resting_collector():
        import torch

    return max(1, torch.cuda.device_count())

"""One run, as a Hydra job."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.config.compose import Composer
from trainer.config.hydra_bridge import HydraRun, literal
from trainer.config.layers import Request
from trainer.launch.job import Caller, Job, Outcome, is_rank_zero, prepare
from trainer.launch.output_folder import claimed, configured_folder
from trainer.launch.processes import run_ranks
from trainer.storage.run_folder import is_run_folder


def run_one(composer: Composer, config: DictConfig, request: Request, caller: Caller) -> Outcome:
    """Decides on the run and its folder, and runs it with Hydra's callbacks, logging and working directory."""
    config.hydra.mode = RunMode.RUN

    def prepare_in(folder: Path, is_named: bool) -> Job | Outcome:
        config.hydra.runtime.output_dir = literal(folder)
        return prepare(replace(request, cache=OmegaConf.get_cache(config)), composer, folder, is_named, caller)

    with HydraRun(config) as hydra, contextlib.ExitStack() as cleanup:
        folder, is_named = configured_folder(config, "hydra.run.dir")
        job = prepare_in(folder, is_named and not gives_way(request, config.hydra))
        if isinstance(job, Outcome):
            return hydra.report(job)
        if job.config.dry_run:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        else:
            folder = cleanup.enter_context(claimed(job.start.folder, job.start.folder_is_named, "hydra.run.dir"))
            if is_rank_zero():
                if folder != job.start.folder:  # it got a number, which ${hydra:runtime.output_dir} must have too
                    job = prepare_in(folder, False)
                    assert isinstance(job, Job)
                job = replace(job, start=replace(job.start, folder_is_named=True))
        with hydra.job(folder, caller.sets_up_logging):
            return hydra.report(run_ranks(job))


def gives_way(request: Request, hydra: DictConfig) -> bool:
    """Whether `resume` names a run folder, and hydra.run.dir comes from a file, where it is meant for new runs."""
    resume = request.resume
    is_typed = any("hydra.run.dir=" in line for line in OmegaConf.to_container(hydra.overrides.hydra) or ())  # type: ignore[operator]
    return (
        not is_typed
        and resume not in (None, "auto")
        and is_run_folder(Path(hydra.runtime.cwd, Path(str(resume)).expanduser()))
    )

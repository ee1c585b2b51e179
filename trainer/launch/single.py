"""One run, from its overrides."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, read_write

from trainer.config.compose import Composer, hydra_folder
from trainer.launch.job import Outcome, prepare
from trainer.launch.ranks import is_first_rank, run_ranks
from trainer.tracking.console import say


def run_one(
    composer: Composer,
    config: DictConfig,
    lines: Sequence[str],
    command: str,
    given: Mapping[str, Any] | None = None,
) -> Outcome:
    folder, is_named = hydra_folder(config, "run.dir")
    config.hydra.mode = RunMode.RUN

    def task(_: DictConfig) -> Outcome | Exception:
        with read_write(HydraConfig.get()):  # type: ignore[arg-type]
            HydraConfig.get().runtime.output_dir = os.fspath(folder)
        try:
            job = prepare(composer, lines, folder, is_named, command, given=given)
            if not isinstance(job, Outcome):
                return run_ranks(job)
        except Exception as error:  # raised past Hydra, which would add a line of its own
            return error
        if is_first_rank():
            say(f"Nothing to do: the run in {folder} is finished.")
        return job

    callbacks = Callbacks(config)
    callbacks.on_run_start(config=config, config_name="config")
    # Hydra makes the folder that it is pointed to, so it is pointed to one that exists.
    result = run_job(
        task,
        config,
        "hydra.runtime.cwd",
        None,
        HydraContext(composer, callbacks),
        configure_logging=given is None,
    )
    callbacks.on_run_end(config=config, config_name="config", job_return=result)
    if isinstance(result.return_value, Exception):
        raise result.return_value
    outcome: Outcome = result.return_value
    return outcome

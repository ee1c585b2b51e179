"""Sweeps, through Hydra's sweepers and launchers: every job gets its turn, and one table tells how they went."""

import contextlib
import gc
import logging
import math
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.checkpoint.resume import asked_resume, resolve_saved, saved_run
from trainer.config.compose import Composer, hydra_folder
from trainer.config.resolve import resolve
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.files import make_unique
from trainer.hardware.launcher import submitit_job, usable_cores
from trainer.hardware.share import claim_gpus
from trainer.launch.job import InSweep, Outcome, prepare
from trainer.launch.ranks import is_first_rank, record_failure, run_ranks, show_error
from trainer.launch.sweep_table import Row, closing_table
from trainer.stop import QUIET, Stop, catch_signals, read_marker
from trainer.tracking.console import say
from trainer.tracking.folder import holds_run


@dataclass
class _Task:
    """What Hydra calls for each job, perhaps in another process or on another machine."""

    composer: Composer
    command: str
    swept: list[str]
    folder: Path
    marker: Path
    slots: int  # jobs that share this machine at a time

    def __call__(self, _: DictConfig) -> Row:
        hydra = HydraConfig.get()
        lines, folder = _typed(hydra), Path(hydra.runtime.output_dir)
        name = " ".join(line for line in lines if line.lstrip("+~").partition("=")[0] in self.swept)
        group = f"{self.folder.parent.name}/{self.folder.name}"
        place = InSweep(hydra.job.num, name or f"job {hydra.job.num}", group, self.marker, self.slots > 1)
        config = _job_config(self.composer, lines)
        if code := read_marker(self.marker):
            outcome = Outcome("not started", stop=code)
        else:
            outcome = self._run(lines, folder, place)
        if outcome.stop > QUIET and submitit_job() is None:  # Slurm's signals are meant for one job
            _leave_marker(self.marker, outcome.stop)
        elif outcome.status in ("failed", "refused") and config.sweep.fail_fast:
            _leave_marker(self.marker, QUIET)
        with contextlib.suppress(OSError):
            folder.rmdir()  # Hydra made it; it stays only if a run is in it
        outcome.exception = None
        gc.collect()
        return Row(place.number, name, outcome, config.eval.metric, config.eval.mode)

    def _run(self, lines: list[str], folder: Path, place: InSweep) -> Outcome:
        if is_first_rank():
            say(f"\nJob {place.number}: {place.name}")
        try:
            job = prepare(self.composer, lines, folder, True, self.command, place)
            if isinstance(job, Outcome):
                if is_first_rank():
                    say(f"Finished already: {folder}")
                return job
            if self.slots > 1:
                claim_gpus(self.slots, self.marker.name)
            outcome = run_ranks(job)
        except UsageError as error:
            outcome = Outcome("refused", error=str(error), report=f"Error: {error}" * is_first_rank())
        except KeyboardInterrupt:
            return Outcome("not started", stop=128 + signal.SIGINT)
        failed_early = outcome.status in ("failed", "refused") and outcome.folder is None
        if failed_early and is_first_rank() and not holds_run(folder):
            outcome.folder = folder
            record_failure(folder, outcome, lines)
        show_error(outcome)
        return outcome


class _Collector:
    """Stands between the sweeper and its launcher: checks each batch of jobs, and keeps their rows."""

    def __init__(self, launcher: Any, task: _Task, rows: list[Row]) -> None:
        self._launcher, self._task, self._rows = launcher, task, rows

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        for lines in job_overrides:
            _job_config(self._task.composer, lines)
        results: Sequence[JobReturn] = self._launcher.launch(job_overrides, initial_job_idx)
        for result in results:
            row: Row = result.return_value
            self._rows.append(row)
            # The worst value there is, so that a search learns from a diverged trial and goes on.
            worst = math.inf if row.mode == "min" else -math.inf
            result.return_value = worst if row.objective is None else row.objective
        if read_marker(self._task.marker):
            raise _Stopped
        return results


class _Stopped(Exception):
    pass


def run_sweep(composer: Composer, config: DictConfig, lines: Sequence[str], command: str) -> int:
    """Returns the exit status."""
    hydra = config.hydra
    hydra.mode = RunMode.MULTIRUN
    composer.stand_in_for_job(config)
    overrides = composer.parse([*(f"{k}={v}" for k, v in (hydra.sweeper.get("params") or {}).items()), *_typed(hydra)])
    is_search = not hydra.sweeper._target_.endswith("BasicSweeper")
    if not is_search and (ranges := [o.input_line for o in overrides if o.is_interval_sweep()]):
        raise UsageError(f"{ranges[0]} needs a search. Add hydra/sweeper=optuna, or list the values.")
    jobs = [lines, lines] if is_search else BasicSweeper.split_arguments(overrides, None)[0]
    sources = [asked_resume(composer.request(job)) for job in jobs]
    for source in set(sources) - {None, "auto"}:
        if sources.count(source) > 1 and Path(str(source)).expanduser().is_dir():
            raise UsageError(
                f"Several jobs would continue resume={source} in place, one after the other. "
                "Give a checkpoint file, so that each job branches from it."
            )
    if is_search:
        _aim_search(composer, config, lines)
    else:  # a mistake in any job is found before the first one starts
        for job in jobs:
            _job_config(composer, job)

    folder, is_named = hydra_folder(config, "sweep.dir")
    resume = asked_resume(composer.request(lines))
    resumes = resume is not None or any(override.key_or_group == "resume" for override in overrides)
    if resume == "auto" and not is_named:
        raise UsageError("resume=auto needs a folder to look in. Add hydra.sweep.dir=FOLDER.")
    if is_named and not resumes and any(map(holds_run, folder.glob("*/"))):
        raise UsageError(f"{folder} already holds runs. Continue them with resume=auto, or choose another folder.")

    with _sweep_folder(folder, is_named) as (folder, rows):
        hydra.sweep.dir = os.fspath(folder).replace("${", "\\${")
        composer.sweep_dir = hydra.sweep.dir
        swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
        task = _Task(composer, command, swept, folder, folder / f".stop-{os.urandom(4).hex()}", _slots(hydra.launcher))
        code = _sweep(composer, config, task, rows)
    failed = [row for row in rows if row.outcome.status in ("failed", "refused")]
    if is_first_rank() and rows and folder.exists():
        say(closing_table(rows, folder))
        if any(row.outcome.status in ("stopped", "not started") for row in rows) or code:
            again = [line for line in lines if not line.startswith("hydra.sweep.dir=")]
            again += [f"hydra.sweep.dir={folder}", *["resume=auto"] * (not resumes)]
            say(f"Continue the sweep with:\n  {command} -m {shlex.join(again)}")
    if code > QUIET:
        return code
    if failed and all(row.outcome.status in ("refused", "not started") for row in rows):
        return 2
    return int(bool(failed) and (not is_search or len(failed) == len(rows) or code == QUIET))


def _sweep(composer: Composer, config: DictConfig, task: _Task, rows: list[Row]) -> int:
    """Fills `rows`, and returns the code that stopped the sweep, or 0."""
    stop = Stop()

    def on_signal(number: int) -> None:
        stop.on_signal(number)
        _leave_marker(task.marker, 128 + number)

    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name="config")
    context = HydraContext(composer, callbacks)
    sweeper: Any = Plugins.instance().instantiate_sweeper(config=config, hydra_context=context, task_function=task)
    inner = getattr(sweeper, "sweeper", sweeper)  # Hydra's plugins wrap the one that does the work
    inner.launcher = _Collector(inner.launcher, task, rows)
    logging.getLogger("hydra._internal.core_plugins.basic_launcher").addFilter(_never)
    try:
        with catch_signals(on_signal), contextlib.suppress(_Stopped):
            sweeper.sweep(arguments=_typed(config.hydra))
        callbacks.on_multirun_end(config=config, config_name="config")
        return read_marker(task.marker)
    finally:
        task.marker.unlink(missing_ok=True)


def _typed(hydra: Any) -> list[str]:
    lines: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    return list(lines)


def _never(record: logging.LogRecord) -> bool:
    return False  # each job prints its own heading


@contextlib.contextmanager
def _sweep_folder(folder: Path, is_named: bool) -> Iterator[tuple[Path, list[Row]]]:
    """Removed again if it is new and nothing ran in it."""
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    is_new = not (is_named and folder.exists())
    rows: list[Row] = []
    try:
        if not is_named:
            folder = make_unique(folder) if is_first_rank() else Path(tempfile.mkdtemp())
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the sweep's folder {folder}: {error.strerror}. Set hydra.sweep.dir.") from None
    try:
        yield folder, rows
    finally:
        ran = any(row.outcome.status not in ("refused", "planned", "not started") for row in rows)
        is_ours = is_new and (is_first_rank() or not is_named)
        if is_ours and not (ran and is_first_rank()) and not any(folder.glob("**/config.yaml")):
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                for parent in new_parents:
                    parent.rmdir()


def _job_config(composer: Composer, lines: Sequence[str]) -> Config:
    request = composer.request(lines)
    resume = asked_resume(request)
    if resume in (None, "auto"):
        return resolve(request)[0]
    return resolve_saved(request, *saved_run(Path(str(resume)).expanduser()), composer.request)[0]


def _aim_search(composer: Composer, config: DictConfig, lines: Sequence[str]) -> None:
    if "direction" not in config.hydra.sweeper:
        return
    goal = resolve(composer.request([line for line in lines if not line.startswith("lr_scaling.")]))[0].eval
    direction = "minimize" if goal.mode == "min" else "maximize"
    typed = any(line.startswith("hydra.sweeper.direction=") for line in lines)
    if typed and direction not in str(config.hydra.sweeper.direction):
        raise UsageError(f"hydra.sweeper.direction contradicts eval.mode={goal.mode} for {goal.metric}. Leave it out.")
    config.hydra.sweeper.direction = direction


def _slots(launcher: DictConfig) -> int:
    jobs = int(launcher.get("n_jobs") or 1)
    return jobs if jobs > 0 else max(1, usable_cores() + 1 + jobs)


def _leave_marker(marker: Path, code: int) -> None:
    if code > read_marker(marker):
        with contextlib.suppress(OSError):
            marker.write_text(str(code))

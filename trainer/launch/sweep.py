"""A sweep, through Hydra's sweepers and launchers: every job is checked and gets its turn, and one table ends it."""

import contextlib
import math
import multiprocessing
import os
import shlex
import shutil
import signal
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.types import RunMode
from omegaconf import DictConfig

from trainer.config.compose import Composer
from trainer.config.hydra_bridge import Launch, as_hydra_config, grid, literal, plain_list, redact_file, run_sweeper
from trainer.config.layers import LENGTHS
from trainer.config.resolve import resolve
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.errors import RunError, UsageError
from trainer.launch.job import Caller, Outcome, is_rank_zero
from trainer.launch.output_folder import claimed, configured_folder
from trainer.launch.sweep_job import SweepTask, leave_marker
from trainer.launch.sweep_table import JobResult, closing_table
from trainer.parallel.stop import QUIET, Stop, catch_signals, read_marker
from trainer.start.decide import preview
from trainer.storage.run_folder import RunFolder, is_run_folder
from trainer.tracking.console import say

MAX_JOBS = 10_000


def sweep_for(composer: Composer, config: DictConfig, lines: Sequence[str], command: str) -> "_Grid":
    """The sweep that `lines` ask for. Making it finds the mistakes in any job, and writes nothing."""
    kinds = {"BasicSweeper": _Grid, "CompareSweeper": _Comparison}
    return kinds.get(config.hydra.sweeper._target_.rpartition(".")[2], _Search)(composer, config, lines, command)


class _Grid:
    """A sweep whose jobs are all known at its start."""

    _always_resumes = False

    def __init__(self, composer: Composer, config: DictConfig, lines: Sequence[str], command: str) -> None:
        self._composer, self._config, self._lines, self._command = composer, config, lines, command
        self._checked: dict[tuple[str, ...], Config] = {}
        self._sources: set[str | None] = set()  # what the jobs so far resume
        self._rows: list[JobResult] = []
        hydra = config.hydra
        hydra.mode = RunMode.MULTIRUN
        self._is_submitted = "submitit" in hydra.launcher._target_  # its jobs run elsewhere, and write to logs
        if "signal_delay_s" in hydra.launcher:  # or a short job would be told to save as it starts
            hydra.launcher.signal_delay_s = min(hydra.launcher.signal_delay_s, hydra.launcher.timeout_min * 30)
        configured = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
        overrides = composer.parse([*configured, *plain_list(hydra.overrides.task)])
        self._swept = [o.get_key_element().lstrip("+~") for o in overrides if o.is_sweep_override()]
        resume = composer.request(lines).resume
        self._resumes = resume is not None or "resume" in self._swept or self._always_resumes

        with as_hydra_config(config, stand_in=True):
            self._folder, self._is_named = configured_folder(config, "hydra.sweep.dir")
            self._prepare(overrides, resume)
        if "${" in str(self._folder):
            raise UsageError(f"{self._folder} has ${{ in its path, which Hydra cannot write to. Set hydra.sweep.dir.")
        if resume == "auto" and not self._is_named:
            raise UsageError("resume=auto needs a folder to look in. Add hydra.sweep.dir=FOLDER.")
        if (
            self._is_named
            and not self._resumes
            and any(RunFolder(path).holds_run() for path in self._folder.glob("*/"))
        ):
            raise UsageError(
                f"{self._folder} already holds runs. Continue them with resume=auto, or choose another folder."
            )

    def run(self) -> int:
        """Runs the jobs, and returns the exit status."""
        is_new = not (self._is_named and self._folder.exists())
        with claimed(self._folder, self._is_named, "hydra.sweep.dir") as folder:
            self._config.hydra.sweep.dir = literal(folder)
            try:
                code = self._run_jobs(folder / f".stop-{os.urandom(4).hex()}")
            finally:
                ran = any(row.outcome.status not in ("refused", "planned", "not started") for row in self._rows)
                has_logs = any(folder.glob(".submitit/*/*"))
                has_runs = any(folder.glob(f"**/[!.]*/{RunFolder.CONFIG}"))
                if is_new and is_rank_zero() and not (ran or has_logs or has_runs):
                    shutil.rmtree(folder, ignore_errors=True)
        statuses = [row.outcome.status for row in self._rows]
        if is_rank_zero() and statuses and folder.exists():
            self._show_results(folder)
            if code or {"stopped", "not started"} & {*statuses}:
                again = [line for line in self._lines if not line.startswith("hydra.sweep.dir=")]
                again += [f"hydra.sweep.dir={folder}", *([] if self._resumes else ["resume=auto"])]
                say(f"Continue the sweep with:\n  {self._command} -m {shlex.join(redact(again))}")
        failed = statuses.count("failed") + statuses.count("refused")
        if code > QUIET:
            return code
        if failed and {*statuses} <= {"refused", "not started"}:
            return 2
        return int(self._has_failed(failed, was_cut_short=code == QUIET))

    def _prepare(self, overrides: list[Override], resume: str | None) -> None:
        count_grid(overrides)
        for job in grid(overrides):
            self._check(job)

    def _naming_keys(self) -> list[str]:
        """The keys whose values tell the jobs apart."""
        return self._swept

    def _for_sweeper(self, row: JobResult) -> Any:
        """The objective, or else the worst value there is, so that a search learns from a diverged trial."""
        worst = math.inf if row.mode == "min" else -math.inf
        return worst if row.objective is None else row.objective

    def _show_results(self, folder: Path) -> None:
        say(closing_table(self._rows, folder))

    def _has_failed(self, failed_jobs: int, was_cut_short: bool) -> bool:
        return failed_jobs > 0

    def _run_jobs(self, marker: Path) -> int:
        """Returns the code that stopped the sweep, or 0."""
        task, stop = SweepTask(self._composer, Caller(self._command), self._swept, marker), Stop()

        def on_signal(number: int) -> None:
            if not (number == signal.SIGHUP and self._is_submitted):  # queued jobs outlive the shell
                stop.on_signal(number)
                leave_marker(marker, 128 + number)

        try:
            with (
                catch_signals(on_signal, _kill_workers),
                contextlib.suppress(_Stopped),
                as_hydra_config(self._config, stand_in=True),
            ):
                run_sweeper(self._composer, self._config, task, lambda *batch: self._launch(task, *batch))
            return read_marker(marker)
        finally:
            marker.unlink(missing_ok=True)

    def _launch(
        self, task: SweepTask, launch: Launch, jobs: Sequence[Sequence[str]], first: int
    ) -> Sequence[JobReturn]:
        """Stands between the sweeper and its launcher: checks a batch of jobs, keeps their rows, and scores them."""
        folder = task.marker.parent
        redact_file(folder / "multirun.yaml")
        configs = [self._checked.get(tuple(lines)) or self._check(lines) for lines in jobs]
        task.fail_fast = any(config.sweep.fail_fast for config in configs)
        task.swept = self._naming_keys()
        if self._is_submitted:
            launcher = self._config.hydra.launcher
            say(f"Submitting {len(jobs)} job(s). Their logs are in {launcher.submitit_folder}")
            if (times := launcher.get("max_num_timeout")) is not None:
                hours = (times + 1) * launcher.timeout_min / 60
                say(f"Each may run for {hours:,.4g} hours, as hydra.launcher.max_num_timeout allows {times} requeues.")
        try:
            results = launch(jobs, first)
        except Exception as error:  # as when there is no sbatch, or a job is killed
            if read_marker(task.marker) > QUIET:  # by the signal that stops the sweep
                raise _Stopped from error
            raise RunError(f"The launcher failed: {str(error).strip() or repr(error)}") from error
        for number, (lines, config, result) in enumerate(zip(jobs, configs, results, strict=True), first):
            outcome: Outcome = result.return_value
            row = JobResult(number, task.name(list(lines)), outcome, config.eval.metric, config.eval.mode)
            self._rows.append(row)
            if self._is_submitted and outcome.error:
                say(f"Error in job {number}: {outcome.error}", error=True)
            result.return_value = self._for_sweeper(row)
        if read_marker(task.marker):
            raise _Stopped
        return results

    def _check(self, lines: Sequence[str]) -> Config:
        request = self._composer.request(lines)
        resume = request.resume
        if resume in self._sources:
            _refuse_in_place_resume(resume)
        self._sources.add(resume)
        config = self._checked[tuple(lines)] = preview(request, self._composer.request)
        return config


def _major(package: str) -> int:
    return int(metadata.version(package).partition(".")[0])


def _kill_workers() -> None:
    for worker in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            os.kill(cast(int, worker.pid), signal.SIGKILL)


def _refuse_in_place_resume(resume: str | None) -> None:
    """For a `resume` that several jobs share."""
    if resume is not None and resume != "auto" and is_run_folder(Path(resume).expanduser()):
        raise UsageError(
            f"Several jobs would continue resume={resume} in place, one after the other. "
            "Give a checkpoint file, so that each job branches from it."
        )


class _Search(_Grid):
    """A sweep that chooses each job from the results so far. Some of them may fail."""

    def _prepare(self, overrides: list[Override], resume: str | None) -> None:
        sweeper = self._config.hydra.sweeper
        refuse_too_many(sweeper.get("n_trials") or 0)
        _refuse_in_place_resume(resume)
        if "direction" not in sweeper:
            return
        if sweeper.get("storage") and _major("optuna") < 3 and _major("sqlalchemy") >= 2:
            raise UsageError("hydra.sweeper.storage needs SQLAlchemy 1 with this Optuna: pip install 'sqlalchemy<2'.")
        goal = resolve(self._composer.request([x for x in self._lines if not x.startswith("lr_scaling.")]))[0].eval
        direction = "minimize" if goal.mode == "min" else "maximize"
        is_typed = any(line.startswith("hydra.sweeper.direction=") for line in self._lines)
        if is_typed and direction not in str(sweeper.direction):
            raise UsageError(
                f"hydra.sweeper.direction contradicts eval.mode={goal.mode} for {goal.metric}. Leave it out."
            )
        sweeper.direction = direction

    def _has_failed(self, failed_jobs: int, was_cut_short: bool) -> bool:
        return failed_jobs > 0 and (was_cut_short or failed_jobs == len(self._rows))


class _Comparison(_Grid):
    """Its sweeper checks its own jobs and folder, judges their outcomes, and ends with its own report."""

    _always_resumes = True

    def _prepare(self, overrides: list[Override], resume: str | None) -> None:
        _refuse_in_place_resume(resume)

    def _naming_keys(self) -> list[str]:
        sweeper = self._config.hydra.sweeper
        lengths = [f"train.{key}" for key in LENGTHS] if len(sweeper.lengths) > 1 else []
        of_rungs = [word.lstrip("+").partition("=")[0] for text in sweeper.ladder for word in str(text).split()]
        return list(dict.fromkeys([*self._swept, *sweeper.tune, "seed", *lengths, *of_rungs]))

    def _for_sweeper(self, row: JobResult) -> Any:
        return row.outcome

    def _show_results(self, folder: Path) -> None:
        pass

    def _has_failed(self, failed_jobs: int, was_cut_short: bool) -> bool:
        return was_cut_short


class _Stopped(Exception):
    """Ends the sweeper's loop."""


def count_grid(overrides: list[Override]) -> int:
    """Returns how many combinations the overrides make, without listing them. Too many are refused."""
    count = math.prod({override.get_key_element(): _count_values(override) for override in overrides}.values())
    refuse_too_many(count)
    return int(count)


def _count_values(override: Override) -> float:
    """How many values an override sweeps over, without listing a range."""
    if not override.is_sweep_override():
        return 1
    if override.is_interval_sweep():
        raise UsageError(f"{override.input_line} needs a search. Add hydra/sweeper=optuna, or list the values.")
    values: Any = override.value()
    if override.is_range_sweep():
        count = (values.stop - values.start) / values.step if values.step else math.inf
    else:
        count = len(list(override.sweep_string_iterator()))
    if not count > 0:
        raise UsageError(f"{override.input_line} gives no value, so the sweep would have no job.")
    return math.ceil(count) if math.isfinite(count) else count


def refuse_too_many(jobs: float) -> None:
    if jobs > MAX_JOBS:
        raise UsageError(f"The sweep has {jobs:,} jobs, and the limit is {MAX_JOBS:,}. Sweep over fewer values.")

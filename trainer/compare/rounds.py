"""Runs a comparison: rounds of tuning, one of fresh seeds, and the report. Each round is one batch for the launcher."""

import itertools
import math
from pathlib import Path

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from trainer.compare.candidate import Candidate, Trial, key_of
from trainer.compare.ledger import Ledger, Result
from trainer.compare.plan import ComparisonPlan
from trainer.compare.tuning import Point, Tuning
from trainer.config.overrides import quote
from trainer.config.secrets import redact
from trainer.errors import RunError, UsageError
from trainer.launch.job import Outcome, command_words, is_rank_zero
from trainer.report.text import assignments, counted, measured
from trainer.report.trials import ForecastRun, Purpose, Tuned, short_name
from trainer.report.write import report_comparison
from trainer.storage.run_folder import RunFolder
from trainer.tracking.console import say, table


class Rounds:
    """Every decision follows from the results so far. So a repeated command retraces them, and runs what is missing."""

    def __init__(self, plan: ComparisonPlan, hydra_config: DictConfig, launcher: Launcher) -> None:
        self._plan, self._launcher = plan, launcher
        folder = Path(hydra_config.hydra.sweep.dir).expanduser().absolute()
        self._ledger = Ledger(folder, plan.candidates, plan.fresh_seeds)
        trials, over = self._ledger.trials, key_of(plan.repeats[0])
        trials.ladder, trials.allow_unequal_data = redact(plan.ladder), plan.allow_unequal_data
        trials.over, trials.repeats = over or None, [line.partition("=")[2] for line in plan.repeats if line]
        trials.program = command_words()
        self._tunings = {c: Tuning(list(c.starts), plan.tuning_runs) for c in plan.candidates}
        self._results: dict[Trial, Result] = {}
        self._config = plan.candidates[0].config
        self._sign = 1 if self._config.eval.mode == "min" else -1

    def run(self) -> None:
        _show(str(self._plan))
        if self._config.dry_run:
            return
        try:
            while self._tune():
                pass
            for rung in range(len(self._plan.ladder) + 1):
                self._confirm(rung)
        except _Unfinished:
            _show("\nThe comparison is not finished, because a run has stopped before its end.")
            return
        self._ledger.trials.is_complete = True
        self._save()
        if is_rank_zero():
            say("")
            report_comparison(self._ledger.folder)
        for candidate in self._plan.candidates:
            trials = self._confirming_trials(candidate) or self._tuning_trials(candidate)
            if error := next((self._results[t].error for t in trials if self._results[t].error), None):
                raise RunError(f"{candidate.name or 'The run'} failed: {error}")
        confirming = [trial for candidate in self._plan.candidates for trial in self._confirming_trials(candidate)]
        if all(math.isnan(self._results[trial].value) for trial in confirming):
            raise RunError("No candidate has a result. If they diverged, start from a lower optimizer.lr.")

    def _tune(self) -> bool:
        """Runs one round, and returns whether there was one."""
        wanted = {
            candidate.trial(point, self._plan.tuning_seed): (candidate, point)
            for candidate in self._plan.candidates
            for point in self._next_points(candidate)
        }
        has_run = self._run("Tuning", {trial: Purpose(c.name, "tuning") for trial, (c, _) in wanted.items()})
        for trial, (candidate, point) in wanted.items():
            value = self._results[trial].value
            self._tunings[candidate].costs[point] = math.inf if math.isnan(value) else self._sign * value
        if has_run:
            _show(f"\n{self._tuning_table()}")
        return bool(wanted)

    def _confirm(self, rung: int) -> None:
        """The candidates take turns, so that a machine's changing speed favours none of them in seconds."""
        runs = [
            (turn, trial, purpose)
            for candidate in self._plan.candidates
            for turn, (trial, purpose) in enumerate(self._confirming_trials(candidate).items())
            if purpose.rung == rung
        ]
        runs.sort(key=lambda run: run[0])
        title = f"Carrying to {' '.join(self._ledger.trials.ladder[rung - 1])}" if rung else "Confirming on fresh seeds"
        self._run(title, {trial: purpose for _, trial, purpose in runs})

    def _tuning_trials(self, candidate: Candidate) -> dict[Trial, Point]:
        return {candidate.trial(point, self._plan.tuning_seed): point for point in self._tunings[candidate].costs}

    def _confirming_trials(self, candidate: Candidate) -> dict[Trial, Purpose]:
        """Returns the runs on fresh seeds, and none for a candidate that failed at every value."""
        tuning, plan = self._tunings[candidate], self._plan
        if tuning.costs.get(tuning.best) == math.inf:
            return {}
        purposes = [Purpose(candidate.name, "confirming", length) for length in plan.lengths]
        purposes += [Purpose(candidate.name, "ladder", rung=rung + 1) for rung in range(len(plan.ladder))]
        runs = itertools.product(plan.repeats, plan.fresh_seeds, purposes)
        return {candidate.trial(tuning.best, seed, why.length, why.rung, repeat): why for repeat, seed, why in runs}

    def _is_broken(self, candidate: Candidate) -> bool:
        """Whether all its runs have failed, and none by diverging. Other values will not help then."""
        trials = self._tuning_trials(candidate)
        return bool(trials) and all(self._results[trial].error for trial in trials)

    def _next_points(self, candidate: Candidate) -> list[Point]:
        if self._is_broken(candidate):
            return []
        tuning = self._tunings[candidate]
        while impossible := {point for point in tuning.next_points() if not self._is_possible(candidate, point)}:
            tuning.impossible |= impossible
        return tuning.next_points()

    def _is_possible(self, candidate: Candidate, point: Point) -> bool:
        """Whether a run can have these values. It cannot have a decay of 1.9, or half a layer."""
        if min(candidate.values(point).values(), default=1) <= 0:
            return False
        try:
            self._plan.compose(candidate.trial(point, self._plan.tuning_seed).lines)
        except UsageError:
            if not any(point):
                raise
            return False
        return True

    def _run(self, title: str, runs: dict[Trial, Purpose]) -> bool:
        """Gets a result for each of `runs`, and returns whether any had to be launched for that."""
        self._ledger.trials.runs |= {trial.folder: purpose for trial, purpose in runs.items()}
        self._results |= {t: result for t in runs if (result := self._ledger.earlier_result(t, self._config))}
        if not (missing := [trial for trial in runs if trial not in self._results]):
            return False
        self._save()
        done = sum(run.stage != "unused" for run in self._ledger.trials.runs.values()) - len(missing)
        _show(f"\n{title}: {counted(len(missing), 'run')}, with {done} done so far.")
        returns = self._launcher.launch([self._job(trial) for trial in missing], initial_job_idx=done)
        ended = {trial: self._result(trial, job) for trial, job in zip(missing, returns, strict=True)}
        self._results |= {trial: result for trial, result in ended.items() if result}
        if None in ended.values():
            raise _Unfinished
        if all(result.is_refused for result in self._results.values()):
            raise UsageError(f"No run could start. {self._results[missing[0]].error}")
        return True

    def _job(self, trial: Trial) -> list[str]:
        continues = RunFolder(self._ledger.folder / trial.folder).holds_run() and self._config.resume is None
        return [*trial.lines, *(["resume=auto"] if continues else []), f"hydra.sweep.subdir={quote(trial.folder)}"]

    def _result(self, trial: Trial, job: JobReturn) -> Result | None:
        """Under torchrun every rank sweeps, and only the outcome is sure to tell them all the same."""
        try:
            outcome = job.return_value
        except Exception as error:  # from a user's own application, in which trainer.fit raises
            outcome = Outcome("failed", error=str(error) or repr(error))
        if not isinstance(outcome, Outcome):
            return Result.of(self._ledger.summary(trial), self._config)
        if outcome.status == "refused":
            if outcome.folder is None and self._ledger.summary(trial).get("status") not in (None, "failed"):
                raise UsageError(outcome.error)  # it is the folder that was refused, which says nothing of the values
            return Result(error=outcome.error, is_refused=True)
        failure = {"status": "failed", "error": outcome.error}
        return Result.of(failure if outcome.error else outcome.summary, self._config)

    def _save(self) -> None:
        self._ledger.trials.candidates = {
            candidate.name: Tuned(candidate.values(tuning.best), tuning.edges)
            for candidate, tuning in self._tunings.items()
        }
        for candidate, run in self._plan.forecasts.items():
            lines = candidate.lines_with(candidate.values(self._tunings[candidate].best), run.overrides)
            words = [line for line in redact(lines) if not key_of(line).startswith("hydra")]
            self._ledger.trials.forecasts[candidate.name] = ForecastRun(words, run.parameters, run.flops)
        self._ledger.save()

    def _tuning_table(self) -> str:
        rows = [("candidate", "runs", "best so far", self._config.eval.metric, "")]
        for candidate, tuning in self._tunings.items():
            values = assignments(candidate.values(tuning.best))
            state = "still searching" if tuning.next_points() else "at the edge" if tuning.edges else "tuned"
            cost = tuning.costs.get(tuning.best, math.nan)
            if self._is_broken(candidate) or (cost == math.inf and not tuning.next_points()):
                state = "failed"
            best = measured(self._sign * cost)
            rows.append((short_name(candidate.name), str(len(tuning.costs)), values, best, state))
        return table(rows)


class _Unfinished(Exception):
    """A run was stopped, as by its time limit, and what comes next depends on its result."""


def _show(text: str) -> None:
    if is_rank_zero():
        say(text)

"""A comparison's folder: what earlier commands have left in it, and the record that the report reads."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trainer.compare.candidate import Candidate, Trial, key_of
from trainer.config import secrets
from trainer.config.roles import role_of
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.files import write_atomically, write_error
from trainer.launch.job import is_rank_zero
from trainer.report.files import number
from trainer.report.runs import DIVERGED
from trainer.report.trials import FILE, Purpose, Trials, read_trials
from trainer.storage import migrate
from trainer.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    value: float = math.nan  # of the objective; NaN if the run diverged or failed
    error: str = ""  # of a failure other than divergence
    is_refused: bool = False  # the failure is a mistake in the command, found before training

    @classmethod
    def of(cls, summary: Mapping[str, Any], config: Config) -> "Result | None":
        """Returns None if the run has not ended."""
        if summary.get("status") == "failed":
            error = str(summary.get("error"))
            return cls(error="" if error.startswith(DIVERGED) else error)
        if summary.get("status") != "finished":
            return None
        metrics = [config.eval.metric]
        if metrics == ["val/loss"]:  # which the run itself replaces if it has no such set
            metrics += [*(key for key in summary if re.fullmatch("val/.+/loss", key)), "train/loss"]
        return cls(next((number(summary[key]) for key in metrics if key in summary), math.nan))


class Ledger:
    """Keeps comparison.json. Making it refuses a folder whose runs would not be this comparison's."""

    def __init__(self, folder: Path, candidates: list[Candidate], seeds: range) -> None:
        self.folder = folder
        before = read_trials(folder)
        if before is None and any(RunFolder(path).holds_run() for path in folder.glob("*/")):
            raise UsageError(f"{folder} holds runs that are no comparison's. Choose another hydra.sweep.dir.")
        before = before or Trials()
        unused = {name: Purpose(run.candidate, "unused", run.length, run.rung) for name, run in before.runs.items()}
        self.trials = Trials(runs=unused, seeds=list(seeds), configs=before.configs)
        for candidate in candidates:
            self._refuse_change(candidate)

    def earlier_result(self, trial: Trial, config: Config) -> Result | None:
        """A run that failed without diverging has none, since its cause may have been removed."""
        result = Result.of(self.summary(trial), config)
        return None if result is None or result.error else result

    def summary(self, trial: Trial) -> dict[str, Any]:
        return RunFolder(self.folder / trial.folder).summary()

    def save(self) -> None:
        if not is_rank_zero():
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.folder / FILE) as file:
                file.write(msgspec.json.format(msgspec.json.encode(self.trials)) + b"\n")
        except OSError as error:
            raise write_error(self.folder / FILE, error) from None

    def _refuse_change(self, candidate: Candidate) -> None:
        """Only what decides a result is held fixed, and only once the candidate has one."""
        now = {key: str(value) for key, value in candidate.written.items() if _decides_result(key)}
        kept = migrate.compared_defaults(before) if (before := self.trials.configs.get(candidate.name)) else []
        lines = [line for line in secrets.redact(candidate.lines) if _decides_result(key_of(line)) and line not in kept]
        now |= {"resume": str(candidate.branches_from), "the command": " ".join(sorted(lines))}
        then = migrate.compared_config(self.trials.configs.get(candidate.name, now))
        folders = [name for name, run in self.trials.runs.items() if run.candidate == candidate.name]
        if any((self.folder / name / RunFolder.CONFIG).exists() for name in folders):
            for key in filter(then.__contains__, now):  # a newer release may have more keys
                if secrets.differ(old := then[key], new := now[key]):
                    raise UsageError(
                        f"{self.folder} holds another comparison, in which {key} was {old}, not {new}. "
                        "Leave it as it was, or choose another hydra.sweep.dir."
                    )
        self.trials.configs[candidate.name] = now


def _decides_result(key: str) -> bool:
    return key.partition(".")[0] != "hydra" and not role_of(key).is_bookkeeping

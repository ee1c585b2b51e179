"""Finds run folders, and says how each run ended."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import UsageError
from trainer.report.curves import History, read_curves
from trainer.report.files import flattened, number, read_mapping, read_overrides
from trainer.report.text import config_value, printable
from trainer.report.trials import Purpose, Trials, read_trials
from trainer.storage import migrate
from trainer.storage.run_folder import RunFolder

DIVERGED = "The run diverged"  # how the error of such a run begins
_STATES = ("finished", "running", "stopped", "failed")


@dataclass(eq=False)
class Run:
    """What one run folder holds. Its curves, value and status are known after `measure`."""

    folder: Path
    config: dict[str, Any]  # dotted keys, as is the summary
    overrides: dict[str, str]
    summary: dict[str, Any]
    problems: list[str]
    name: str = ""
    purpose: Purpose | None = None  # in a comparison
    repeat: str | None = None  # stands in for the seed
    curves: dict[str, History] = field(default_factory=dict)
    value: float = math.nan  # the objective's last value
    status: str = "unknown"  # finished, running, stopped, failed, diverged or unknown

    def measure(self, metric: str) -> None:
        """Reads the curves, and settles `value` and `status`."""
        self.curves = read_curves(self.folder / RunFolder.METRICS, {metric, "train/loss", "lr"}, self.problems)
        status = config_value(self.summary.get("status")).strip().lower()
        if status in _STATES:
            self.status = status
        elif self.summary:
            self.problems.append(f"summary.json has status {status}, not one of {', '.join(_STATES)}")
        curve = self.curves.get(metric)
        # Until a run has finished, its log is fresher than its summary.
        if metric in self.summary and (self.status == "finished" or curve is None):
            self.value = number(self.summary[metric])
        elif curve is None:
            return
        elif self.status == "finished" and curve.steps[-1] < self.updates:
            self.problems.append(f"the final {printable(metric)} is in neither summary.json nor metrics.jsonl")
            return
        else:
            self.value = float(curve.values[-1])
        if self.status == "finished" and math.isnan(self.value):
            self.status = "diverged"

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "diverged")

    @property
    def diverged(self) -> bool:
        return self.status == "diverged" or self.error.startswith(DIVERGED)

    @property
    def unfinished(self) -> bool:
        return self.status != "finished" and not self.failed

    @property
    def error(self) -> str:
        if self.status == "diverged":
            return "its last value is not finite"
        return printable(" ".join(str(self.summary.get("error") or "").split()))

    @property
    def seed(self) -> str:
        return self.repeat or printable(str(self.config.get("seed", self.overrides.get("seed", ""))))

    @property
    def updates(self) -> float:
        return self._latest("step", [curve.steps[-1] for curve in self.curves.values()])

    @property
    def budget(self) -> float:
        """Returns the updates that the run was allowed, of which one that ended early used only some."""
        return number(self.summary.get("max_steps")) if self.summary.get("ended_by") else self.updates

    @property
    def data_seen(self) -> float:
        """Returns the tokens, or else the samples, that the run was allowed."""
        size = number(self.summary.get("effective_batch_size", self.config.get("train.effective_batch_size")))
        return self.budget * size * number(self.config.get("data.block_size") or 1)

    @property
    def seconds(self) -> float:
        return self._latest("train_seconds", [curve.seconds[-1] for curve in self.curves.values()])

    @property
    def is_branch(self) -> bool:
        """Says whether the log starts later than that of a run from step 0 would."""
        curve = self.curves.get("train/loss")
        return curve is not None and bool(curve.steps[0] > number(self.config.get("log.every")))

    def _latest(self, key: str, logged: list[float]) -> float:
        known = [value for value in (number(self.summary.get(key)), *logged) if not math.isnan(value)]
        return float(max(known, default=math.nan))


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Returns every run in or under `folders`, once, named by its path below what they all share."""
    found: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            fault = "is a file" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {fault}. Give a run's folder, a sweep's, or one that holds them.")
        inside = list(_walk(folder, set()))
        if not inside:
            raise UsageError(
                f"No run in {folder}: a run's folder holds {', '.join(RunFolder.RECORDS)}. "
                "Give the folder that training printed, such as outputs or multirun."
            )
        for run in inside:
            found.setdefault(run.folder.resolve(), run)
    shared = os.path.commonpath([path.parent for path in found])
    for path, run in found.items():
        run.name = printable(str(path.relative_to(shared)))
    return list(found.values())


def find_trials(runs: list[Run]) -> Trials | None:
    """If `runs` are all the runs of one comparison, gives each its purpose and returns the comparison's record."""
    folders = {run.folder.resolve().parent for run in runs}
    if len(folders) > 1 or (trials := read_trials(folder := folders.pop())) is None:
        return None
    if {run.folder.resolve().name for run in runs} != {name for name in trials.runs if _is_run(folder / name)}:
        return None
    for run in runs:
        run.purpose = trials.runs[run.folder.resolve().name]
    return trials


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in RunFolder.RECORDS)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Run]:
    if folder.resolve() in seen:  # Links can form a circle.
        return
    seen.add(folder.resolve())
    try:
        # By length first, so that job 10 follows job 9.
        names = sorted((child.name for child in folder.iterdir()), key=lambda name: (len(name), name))
        children = [folder / name for name in names if (folder / name).is_dir()]
    except OSError as error:
        yield Run(folder, {}, {}, {}, [f"the folder cannot be read ({error.strerror})"])
        return
    if present := set(RunFolder.RECORDS).intersection(names):
        run = _read(folder, present)
        # A lone config.yaml, such as the one in conf/, is no run.
        if present != {RunFolder.CONFIG} or "choices.optimizer" in run.config:
            yield run
    for child in children:
        if child.name != RunFolder.WANDB and not child.name.startswith("."):
            yield from _walk(child, seen)


def _read(folder: Path, present: set[str]) -> Run:
    problems: list[str] = []
    stored = read_mapping(folder / RunFolder.CONFIG, problems)
    config = flattened(stored and migrate.config(stored), RunFolder.CONFIG, problems)
    overrides = read_overrides(folder / RunFolder.OVERRIDES, problems)
    summary = migrate.summary(read_mapping(folder / RunFolder.SUMMARY, problems), stored)
    summary = flattened(summary, RunFolder.SUMMARY, problems)
    needed = (RunFolder.CONFIG, RunFolder.METRICS) if summary.get("status") == "finished" else (RunFolder.SUMMARY,)
    problems += [f"{name} is missing" for name in needed if name not in present]
    return Run(folder, config, overrides, summary, problems)

"""Chooses the metric that runs are ranked by."""

import re
from collections import Counter
from dataclasses import dataclass

from trainer.config.direction import direction
from trainer.errors import UsageError, suggest
from trainer.report.curves import logged_keys, read_curves
from trainer.report.runs import Run
from trainer.report.text import listed, printable
from trainer.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Criterion:
    """A metric, and the way that it should go."""

    metric: str
    mode: str  # min or max

    @property
    def sign(self) -> int:
        """Returns the factor, 1 or -1, after which a lower value is the better one."""
        return 1 if self.mode == "min" else -1

    @property
    def name(self) -> str:
        return printable(self.metric)

    @property
    def test_metric(self) -> str:
        """Returns the name of the same metric on the test set, such as test/loss for val/loss."""
        return "test/" + re.sub("^(val|train)/", "", self.metric)

    def __str__(self) -> str:
        return f"{self.name} ({'lower' if self.mode == 'min' else 'higher'} is better)"


def own_objective(run: Run) -> Criterion | None:
    if metric := run.config.get("eval.metric"):
        return Criterion(str(metric), "max" if run.config.get("eval.mode") == "max" else "min")
    return None


def choose_objective(runs: list[Run], metric: str | None, mode: str | None) -> Criterion:
    """Returns what was asked for, else what most finished runs were configured with."""
    if metric and metric.startswith("test/"):
        raise UsageError(
            f"--metric {metric}: a test score no longer tests the setting that it has picked. "
            f"Give --metric val/{metric.removeprefix('test/')}, and {metric} is shown beside it."
        )
    votes: Counter[Criterion] = Counter()
    for run in runs:
        if (own := own_objective(run)) and metric in (None, own.metric):
            votes[own] += len(runs) if run.summary.get("status") == "finished" else 1
    if votes:
        common = votes.most_common(1)[0][0]
        return Criterion(common.metric, mode or common.mode)
    if metric is None:
        metric = "val/loss" if _is_logged("val/loss", runs) else "train/loss"
    elif not _is_logged(metric, runs):
        known = sorted(set().union(*(logged_keys(run.folder / RunFolder.METRICS) for run in runs[:20])))
        offer = f" They logged {listed(known, 20)}." if known else ""
        raise UsageError(f"--metric {metric}: no run logged it.{suggest(metric, known)}{offer}")
    if (mode := mode or direction(metric, {})) is None:
        raise UsageError(f"--metric {metric}: say which way is better, with --mode min or --mode max.")
    return Criterion(metric, mode)


def _is_logged(metric: str, runs: list[Run]) -> bool:
    return any(metric in run.summary for run in runs) or any(
        read_curves(run.folder / RunFolder.METRICS, [metric], []) for run in runs
    )

"""Chooses the metric that runs are ranked by."""

import re
from collections import Counter
from dataclasses import dataclass

from trainer.errors import UsageError, suggest
from trainer.report.curves import logged_keys, read_curves
from trainer.report.runs import Run
from trainer.report.text import listed, printable


@dataclass(frozen=True)
class Objective:
    metric: str
    mode: str  # min or max

    @property
    def sign(self) -> int:
        """Multiplied by this, lower is better."""
        return 1 if self.mode == "min" else -1

    @property
    def name(self) -> str:
        return printable(self.metric)

    def __str__(self) -> str:
        return f"{self.name} ({'lower' if self.mode == 'min' else 'higher'} is better)"


def own_objective(run: Run) -> Objective | None:
    if metric := run.config.get("eval.metric"):
        return Objective(str(metric), "max" if run.config.get("eval.mode") == "max" else "min")
    return None


def choose_objective(runs: list[Run], metric: str | None, mode: str | None) -> Objective:
    """What was asked for, else what most finished runs were configured with."""
    votes: Counter[Objective] = Counter()
    for run in runs:
        if (own := own_objective(run)) and metric in (None, own.metric):
            votes[own] += len(runs) if run.summary.get("status") == "finished" else 1
    if votes:
        common = votes.most_common(1)[0][0]
        return Objective(common.metric, mode or common.mode)
    if metric is None:
        metric = "val/loss" if _is_logged("val/loss", runs) else "train/loss"
    elif not _is_logged(metric, runs):
        known = sorted(set().union(*(logged_keys(run.folder / "metrics.jsonl") for run in runs[:20])))
        offer = f" They logged {listed(known, 20)}." if known else ""
        raise UsageError(f"--metric {metric}: no run logged it.{suggest(metric, known)}{offer}")
    return Objective(metric, mode or _mode_by_name(metric))


def _is_logged(metric: str, runs: list[Run]) -> bool:
    return any(metric in run.summary for run in runs) or any(
        read_curves(run.folder / "metrics.jsonl", [metric], []) for run in runs
    )


def _mode_by_name(metric: str) -> str:
    if re.search(r"(loss|perplexity|mse|mae|seconds)$", metric):
        return "min"
    if re.search(r"(accuracy|top\d+)$", metric):
        return "max"
    raise UsageError(f"--metric {metric}: say which way is better, with --mode min or --mode max.")

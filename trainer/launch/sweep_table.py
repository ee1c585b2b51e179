"""The table that ends a sweep."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.launch.job import Outcome
from trainer.tracking.console import table


@dataclass
class JobResult:
    number: int
    name: str
    outcome: Outcome
    metric: str
    mode: str

    def __post_init__(self) -> None:
        summary = self.outcome.summary
        if self.metric == "val/loss" and self.metric not in summary and self.outcome.status == "finished":
            self.metric = "train/loss"  # there was no validation data

    @property
    def objective(self) -> float | None:
        return self.outcome.summary.get(self.metric) if self.outcome.status == "finished" else None


def closing_table(rows: Sequence[JobResult], folder: Path) -> str:
    ranked = [row for row in rows if row.objective is not None]
    best = min(ranked, key=lambda row: (row.objective or 0.0) * (1 if row.mode == "min" else -1), default=None)
    lines = [("job", "overrides", "status", "step", (best or rows[0]).metric, "")]
    for row in rows:
        outcome = row.outcome
        status = "failed" if outcome.status == "refused" else outcome.status
        value = "" if row.objective is None else f"{row.objective:.4f}"
        remark = "best" if row is best and len(ranked) > 1 else textwrap.shorten(outcome.error, 60, placeholder="...")
        lines.append((str(row.number), row.name, status, str(outcome.summary.get("step", "")), value, remark))
    return f"\n{table(lines)}\n\nCompare them with: trainer-report {shlex.quote(str(folder))}"

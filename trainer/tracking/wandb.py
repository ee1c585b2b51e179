"""Weights & Biases as a tracker."""

import resource
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.tracking.tracker import RunInfo, Tracker
from trainer.tracking.wandb_run import WandbRun


class WandbTracker(Tracker):
    """Records a run in W&B. Only the constructor raises: later trouble with W&B costs a warning."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def start(self, run: RunInfo) -> None:
        self._run = WandbRun(
            self._settings,
            folder=run.folder,
            config=run.config,
            columns=run.headline,
            default_name=run.name,
            default_group=run.group,
            resumed=run.resumed,
            say=run.say,
        )

    def advance(self, step: int) -> None:
        self._run.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        memory = {"memory_mb": _peak_memory_mb()} if "train/loss" in metrics else {}
        self._run.log({"step": step, **metrics, **memory})

    def log_text(self, step: int, name: str, text: str) -> None:
        self._run.log_text(step, text)

    def log_table(self, step: int, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._run.log_predictions(step, list(columns), [list(row) for row in rows])

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        self._run.finish(summary, best_checkpoint)


def _peak_memory_mb() -> float:
    """Returns the most memory that this process has held: on its GPU, if it has used one."""
    torch = sys.modules.get("torch")
    if torch and (on_gpu := torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()):
        return on_gpu / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

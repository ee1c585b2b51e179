"""The interface of everything that records a run: the run folder, the console, W&B."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

EVALUATION_PREFIXES = ("val/", "val_ema/", "test/", "test_ema/")


@dataclass(frozen=True)
class RunInfo:
    """What a tracker is told of a run before its first update. It holds no credentials."""

    folder: Path
    name: str
    group: str | None  # the sweep, if the run is a job of one
    config: Mapping[str, Any]
    headline: Mapping[str, Any]  # lr, effective_batch_size, world_size and parameters
    resumed: bool  # whether the folder holds an earlier attempt at this run
    step: int  # updates done: what an earlier attempt logged after this step will be logged again
    evaluated_step: int  # the same for evaluations, as one may still be due at `step`
    max_steps: int
    say: Callable[[str], None]  # shows a line to the user, above the progress bar


class Tracker:
    """Records what the loop hands to it, and decides nothing. Only rank 0 has trackers.

    Every method does nothing by default, so a subclass overrides the ones that it needs.
    """

    def start(self, run: RunInfo) -> None:
        """Opens the record of a new or a resumed run."""

    def advance(self, step: int) -> None:
        """Notes that update number `step` is done. It is called for every update, so it must be quick."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Records one line of numbers, which may be NaN or infinite. A step can have several lines."""

    def log_text(self, step: int, name: str, text: str) -> None:
        """Records a text."""

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        """Records a uint8 image of shape (height, width, 1 or 3 or 4)."""

    def log_table(self, step: int, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Records a table, whose cells are numbers, texts or images."""

    def update_summary(self, summary: Mapping[str, Any]) -> None:
        """Records where the run stands, as in summary.json, after each evaluation and each checkpoint."""

    def flush(self) -> None:
        """Makes the lines so far outlast a crash. A checkpoint follows, and must not be ahead of them."""

    def finish(self, summary: Mapping[str, Any], best_checkpoint: Path | None, hurry: bool) -> None:
        """Closes the record. With `hurry` the process is about to be killed, so no upload may be waited for."""

"""Lets the task show what the trained model makes of a few samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainer.config.schema import Config
from trainer.engine.hooks import RunView
from trainer.engine.state import TrainState
from trainer.loading.datasets import Splits
from trainer.tracking.trackers import Trackers


@dataclass(frozen=True)
class Examples:
    """The second argument of a task's `log_samples(run, examples)`."""

    batch: Callable[[int], Any]  # of so many evenly spaced held-out samples, on the host; None for a stream
    to_device: Callable[[Any], Any]
    splits: Splits
    config: Config


def log_samples(state: TrainState, run: RunView, trackers: Trackers) -> None:
    """All ranks call this, as rank 0 may need the others in order to call the model."""
    if not hasattr(state.learner.task, "log_samples"):
        return
    examples = Examples(state.data.spaced_batch, state.strategy.device.put, state.data.splits, state.config)
    with state.strategy.inference(), state.strategy.forbid_partial_reads(), torch.no_grad(), trackers.logging_samples():
        try:
            if state.ranks.rank == 0:
                state.learner.task.log_samples(run, examples)
        except Exception as error:  # the run is finished and saved; a sample is an extra
            trackers.say(f"Warning: no samples could be made: {error}")
    state.learner.train()

"""Evaluation: every validation sample once, on any number of ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.data.seeding import derive, seed_all
from trainer.engine.build import Run


def evaluate(run: Run, stop_request: Callable[[], int]) -> dict[str, float] | None:
    """The `val/*` and `val_ema/*` metrics, or None if the run was asked to stop meanwhile."""
    run.learner.set_training(False)
    try:
        metrics = _means(run, "val", stop_request)
        if metrics is not None and run.ema is not None:
            with run.ema.swapped_in():
                averaged = _means(run, "val_ema", stop_request)
            metrics = averaged and metrics | averaged
        return metrics
    finally:
        run.learner.set_training(True)


@torch.no_grad()
def _means(run: Run, prefix: str, stop_request: Callable[[], int]) -> dict[str, float] | None:
    sums: dict[str, Any] = {}
    count: Any = 0.0
    stopped = False
    # The same noise at every evaluation, for a task that draws some.
    seed_all(derive("evaluation", run.ranks.rank), run.device.torch)
    batch_size = run.config.eval.batch_size or run.config.train.batch_size or run.plan.batch.micro
    for batch in run.data.validation_batches(batch_size):
        if stopped := bool(stop_request()):
            break
        loss, counted, metrics = run.learner(batch, compiled=False)
        counted = _wide(counted)
        count = count + counted
        for name, value in {"loss": loss, **metrics}.items():
            # A task may return 0 / 0 for a batch with nothing to count.
            sums[name] = sums.get(name, 0.0) + torch.where(counted > 0, _wide(value), 0.0)
    parts = run.ranks.gather((stopped, float(count), {name: float(value) for name, value in sums.items()}))
    if any(stopped for stopped, _, _ in parts):
        return None
    total = sum(count for _, count, _ in parts)
    means = {name: value / total if total else math.nan for name, value in add_up([part for *_, part in parts]).items()}
    return {f"{prefix}/{name}": value for name, value in run.learner.finalize(means).items()}


def add_up(parts: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}


def _wide(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), dtype=torch.float64)
    return (value.cpu() if value.device.type == "mps" else value).double().reshape(())

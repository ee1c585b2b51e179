"""Builds the evaluator and its metrics."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer.build.trial import is_batchnorm_without_statistics
from trainer.config.instantiate import instantiate
from trainer.engine.evaluate import Evaluator
from trainer.engine.state import TrainState


def build_evaluator(state: TrainState) -> Evaluator:
    config, learner, batch = state.config, state.learner, state.plan.batch
    settings, micro = config.eval, None if config.train.batch_size == "auto" else config.train.batch_size
    metrics = {name: _metric(node, name, learner.device.torch) for name, node in settings.metrics.items()}
    evaluator = Evaluator(
        learner,
        state.strategy,
        config.seed,
        state.plan.max_steps,
        settings.batch_size or micro or batch.micro,
        metrics,
        settings.predictions,
        batch.effective if learner.is_whole_batch else None,
        state.data.example,
    )
    if (rollout := config.train.rollout).samples:  # each call has its own noise, so all ranks must make the same calls
        evaluator.rolls_out = True
        evaluator.batch_size = evaluator.group_size = settings.batch_size or rollout.batch_size or rollout.samples
    elif getattr(learner.task, "per_micro_batch", False) or any(
        map(is_batchnorm_without_statistics, learner.modules())
    ):
        evaluator.keep_together(settings.batch_size or batch.effective)
    return evaluator


def _metric(node: Mapping[str, Any], name: str, device: torch.device) -> Any:
    metric = instantiate(node, f"eval.metrics.{name}")
    # Rank 0 alone is given the rows, so there is nothing for a metric to synchronise.
    for part in metric.to(device).modules() if isinstance(metric, torch.nn.Module) else ():
        vars(part).update(sync_on_compute=False, _to_sync=False)  # torchmetrics copies the one to the other
    return metric

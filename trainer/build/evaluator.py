"""Builds the evaluator and its metrics, and checks that `eval.metric` will be among their results."""

import contextlib
import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainer.build.preflight import Preflight, is_batchnorm_without_statistics
from trainer.config.instantiate import instantiate, required
from trainer.config.schema import Config
from trainer.engine.context import MAIN
from trainer.engine.evaluate import Evaluator
from trainer.engine.hooks import Hooks
from trainer.engine.learner import Learner
from trainer.engine.metrics import Collector, Rows, finalizes_rows, flat_numbers, unknown_metric
from trainer.engine.phase import Phase
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.parallel.strategy import Strategy
from trainer.plan.run import Plan


def build_evaluator(
    config: Config, plan: Plan, learner: Learner, strategy: Strategy, data: Data, preflight: Preflight
) -> Evaluator:
    settings, collected = config.eval, preflight.collected
    if settings.predictions and collected == {}:
        raise UsageError("eval.predictions has nothing to write. Call context.collect(...) in the task.")
    metrics = {} if collected is None else _metrics(settings.metrics, collected, strategy.device.torch)
    micro = None if config.train.batch_size == "auto" else config.train.batch_size
    couples = strategy.ranks.broadcast(preflight.couples_samples)
    if (couples or any(map(is_batchnorm_without_statistics, learner.modules()))) and not learner.is_whole_batch:
        size = group_size = settings.batch_size or plan.batch.effective
    else:
        size, group_size = (
            settings.batch_size or micro or plan.batch.micro,
            plan.batch.effective * learner.is_whole_batch,
        )
    return Evaluator(
        learner,
        strategy,
        config.seed,
        plan.max_steps,
        size,
        metrics,
        settings.predictions,
        group_size or None,
        data.example,
    )


def _metrics(nodes: Mapping[str, Any], example: Rows, device: torch.device) -> dict[str, Any]:
    """The torchmetrics metrics of `eval.metrics`, each tried on the rows that the check before the run collected."""
    metrics = {}
    for name, node in nodes.items():
        key = f"eval.metrics.{name}"
        metric = instantiate(node, key)
        if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
            raise UsageError(f"{key} is a {type(metric).__name__}. It needs a torchmetrics metric.")
        # Rank 0 alone is given the rows, so there is nothing for a metric to synchronise.
        for part in metric.to(device).modules() if isinstance(metric, torch.nn.Module) else ():
            vars(part).update(sync_on_compute=False, _to_sync=False)  # torchmetrics copies the one to the other
        if not example or (missing := [argument for argument in required(metric.update) if argument not in example]):
            raise UsageError(
                f"{key} needs {', '.join(missing) if example else 'rows'}, and the task collects "
                f"{', '.join(example) or 'nothing'}. Call context.collect(...) in the task, with those names."
            )
        try:
            _try_metric(copy.deepcopy(metric), example, device)
        except (ValueError, RuntimeError, IndexError) as error:
            shapes = ", ".join(f"{column} {tuple(rows.shape)} {rows.dtype}" for column, rows in example.items())
            raise UsageError(f"{key} does not fit what the task collects ({shapes}): {error}") from None
        metrics[name] = metric
    return metrics


def _try_metric(metric: Any, example: Rows, device: torch.device) -> None:
    shapes = {example[name].shape for name in ("preds", "target") if name in example}
    if type(metric).__name__.startswith("Binary") and len(shapes) > 1:
        raise ValueError(
            "a binary metric takes one score a sample. For two outputs, use task: multiclass, num_classes: 2."
        )
    collector = Collector({"": metric}, False, device)
    collector.add(example)
    # Many metrics refuse so few samples, or warn of them. An IndexError is a misfit at any number.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, RuntimeError, ZeroDivisionError):
        collector.compute()


def check_eval_metric(
    config: Config, data: Data, evaluator: Evaluator, preflight: Preflight, hooks: Hooks, phases: Sequence[Phase]
) -> None:
    settings = config.eval
    if not data.validations:
        needs: dict[str, object] = {"eval.only": settings.only and not data.tests, "eval.patience": settings.patience}
        needs |= {
            "eval.metrics": settings.metrics and not data.tests,
            "eval.predictions": settings.predictions and not data.tests,
        }
        for phase in phases:
            key = f"scheduler={config.choices['scheduler']}" if phase.name == MAIN else f"phases.{phase.name}.scheduler"
            needs[key] = phase.schedule.follows_metric
        for key in filter(needs.get, needs):
            raise UsageError(f"{key} needs validation data, and this data has none. Add a validation set.")
    emas = (False,) if config.train.ema_decay is None else (False, True)
    prefixes = [held_out.prefix(ema) for ema in emas for held_out in data.validations]
    known = ["train/loss", *(prefix + name for prefix in prefixes for name in _known_names(evaluator, preflight))]
    # These names are known only after the first evaluation, which checks them.
    later = [f"{prefix}{name}/" for prefix in prefixes for name in settings.metrics]
    later += prefixes if finalizes_rows(evaluator.learner.task) else []
    later += ["val/"] if hooks.listens_to("after_evaluation") else []
    if settings.metric not in known and not settings.metric.startswith(tuple(later)):
        raise UsageError(unknown_metric(settings.metric, known))


def _known_names(evaluator: Evaluator, preflight: Preflight) -> list[str]:
    """The names of an evaluation's results, as far as they can be known beforehand."""
    task, sums = evaluator.learner.task, {"loss": 0, **preflight.metrics}
    shapes = {name: torch.as_tensor(value).squeeze().shape for name, value in sums.items()}
    values = {name: 0.5 / math.sqrt(number) for number, name in enumerate(shapes, 1)}  # no difference is 0
    means = {name: torch.full(shape, values[name]) if shape else values[name] for name, shape in shapes.items()}
    derived = task.finalize(dict(means)) if hasattr(task, "finalize") and not finalizes_rows(task) else None
    return [*flat_numbers(means | (derived or {})), *evaluator.metrics]

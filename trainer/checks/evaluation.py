"""Whether the evaluations will work, and give `eval.metric`."""

import contextlib
import copy
import math
import warnings
from typing import Any

import torch

from trainer.config.instantiate import required
from trainer.engine.context import MAIN
from trainer.engine.evaluate import Evaluator
from trainer.engine.metrics import Collector, Rows, finalizes_rows, flat_numbers, unknown_metric
from trainer.engine.no_trace import in_eval_mode, leaving_no_trace
from trainer.engine.state import TrainState, TrialPass
from trainer.errors import UsageError
from trainer.loading.workers import explain_worker_death


def check_evaluation(state: TrainState) -> None:
    collected = state.trial.collected or {}
    if state.config.eval.predictions and not collected:
        raise UsageError("eval.predictions has nothing to write. Call context.collect(...) in the task.")
    for name, metric in state.evaluator.metrics.items():
        _check_metric(f"eval.metrics.{name}", metric, collected, state.learner.device.torch)
    _check_objective(state)
    for held_out in (*state.data.validations, *state.data.tests):
        with leaving_no_trace(state.learner, set(state.learner.modules())), in_eval_mode(state.learner):
            try:
                state.evaluator.try_on(held_out)
            except (RuntimeError, IndexError, TypeError, ValueError, KeyError) as error:
                if explain_worker_death(error) is not error:
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
                raise UsageError(
                    f"{held_out.key} does not fit the model ({cause}). Make it like the training set."
                ) from error


def _check_metric(key: str, metric: Any, example: Rows, device: torch.device) -> None:
    if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        raise UsageError(f"{key} is a {type(metric).__name__}. It needs a torchmetrics metric.")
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


def _try_metric(metric: Any, example: Rows, device: torch.device) -> None:
    shapes = {example[name].shape for name in ("preds", "target") if name in example}
    if type(metric).__name__.startswith("Binary") and len(shapes) > 1:
        raise ValueError(
            "a binary metric takes one score a sample. For two outputs, use task: multiclass, num_classes: 2."
        )
    collector = Collector({"": metric}, False, device, {})
    collector.add(example)
    # Many metrics refuse so few samples, or warn of them. An IndexError is a misfit at any number.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, RuntimeError, ZeroDivisionError):
        collector.compute()


def _check_objective(state: TrainState) -> None:
    config, data, evaluator, settings = state.config, state.data, state.evaluator, state.config.eval
    if not data.validations:
        needs: dict[str, object] = {"eval.only": settings.only and not data.tests, "eval.patience": settings.patience}
        needs |= {
            "eval.at_start": settings.at_start is True,
            "eval.metrics": settings.metrics and not data.tests,
            "eval.predictions": settings.predictions and not data.tests,
        }
        for phase in state.phases:
            key = f"scheduler={config.choices['scheduler']}" if phase.name == MAIN else f"phases.{phase.name}.scheduler"
            needs[key] = phase.schedule.follows_metric
        for key in filter(needs.get, needs):
            raise UsageError(f"{key} needs validation data, and this data has none. Add a validation set.")
    emas = (False,) if config.train.ema_decay is None else (False, True)
    prefixes = [held_out.prefix(ema) for ema in emas for held_out in data.validations]
    known = ["train/loss", *(prefix + name for prefix in prefixes for name in _known_names(evaluator, state.trial))]
    # These names are known only after the first evaluation, which checks them.
    later = [f"{prefix}{name}/" for prefix in prefixes for name in settings.metrics]
    later += prefixes if finalizes_rows(evaluator.learner.task) else []
    later += ["val/"] if state.hooks.listens_to("after_evaluation") else []
    if settings.metric not in known and not settings.metric.startswith(tuple(later)):
        raise UsageError(unknown_metric(settings.metric, known))


def _known_names(evaluator: Evaluator, trial: TrialPass) -> list[str]:
    """The names of an evaluation's results, as far as they can be known beforehand."""
    task, sums = evaluator.learner.task, {"loss": 0, **trial.metrics}
    shapes = {name: torch.as_tensor(value).squeeze().shape for name, value in sums.items()}
    values = {name: 0.5 / math.sqrt(number) for number, name in enumerate(shapes, 1)}  # no difference is 0
    means = {name: torch.full(shape, values[name]) if shape else values[name] for name, shape in shapes.items()}
    derived = task.finalize(dict(means)) if hasattr(task, "finalize") and not finalizes_rows(task) else None
    return [*flat_numbers(means | (derived or {})), *evaluator.metrics]

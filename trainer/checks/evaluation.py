"""Whether the evaluations will work, and give `eval.metric`."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.checks.passes import Failed
from trainer.checks.samples import calling
from trainer.config.instantiate import required
from trainer.engine.context import MAIN
from trainer.engine.evaluate import Evaluator
from trainer.engine.metrics import Collector, Rows, as_pair, finalizes_rows, flat_numbers, unknown_metric
from trainer.engine.no_trace import in_eval_mode, leaving_no_trace
from trainer.engine.state import TrainState
from trainer.errors import UsageError
from trainer.loading.workers import explain_worker_death
from trainer.tracking.folder import rows_as_json
from trainer.tracking.tracker import EVALUATION_PREFIXES


def check_evaluation(state: TrainState) -> None:
    sums, collected = {"loss": 0, **state.trial.metrics}, state.trial.collected or {}
    if state.evaluator.rolls_out:
        sums, collected = next(_tried_sets(state), ({}, {}))
    if state.config.eval.predictions and not collected:
        raise UsageError("eval.predictions has nothing to write. Call context.collect(...) in the task.")
    if state.config.eval.predictions:
        _check_writable(collected)
    for name, metric in state.evaluator.metrics.items():
        _check_metric(f"eval.metrics.{name}", metric, collected, state.learner.device.torch)
    _check_needs_validation(state)
    _check_objective(state, _evaluation_names(state.evaluator, sums))
    list(_tried_sets(state))


def _tried_sets(state: TrainState) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The sums and the collected rows of the first samples of each held-out set."""
    for held_out in (*state.data.validations, *state.data.tests):
        with leaving_no_trace(state.learner, set(state.learner.modules())), in_eval_mode(state.learner):
            try:
                sums, collected = state.evaluator.try_on(held_out)
            except (RuntimeError, IndexError, TypeError, ValueError, KeyError) as error:
                if explain_worker_death(error) is not error:
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
                if "require grad" in cause:
                    raise UsageError(
                        "The task takes a gradient, and an evaluation runs without gradients. Put that part of the "
                        "task into `with torch.enable_grad():`."
                    ) from error
                raise UsageError(
                    f"{held_out.key} does not fit the model ({cause}). Make it like the training set."
                ) from error
        yield dict(sums), dict(collected)


def _check_writable(collected: Rows) -> None:
    try:
        rows_as_json({name: rows for name, rows in collected.items() if isinstance(rows, list)})
    except TypeError as error:
        raise UsageError(f"eval.predictions cannot write a collected list as JSON ({error}). Convert it.") from None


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
        shapes = ", ".join(
            f"{column} {tuple(rows.shape)} {rows.dtype}" if isinstance(rows, Tensor) else f"{column}, a list"
            for column, rows in example.items()
        )
        raise UsageError(f"{key} does not fit what the task collects ({shapes}): {error}") from None


def _try_metric(metric: Any, example: Rows, device: torch.device) -> None:
    shapes = {example[name].shape for name in ("preds", "target") if isinstance(example.get(name), Tensor)}
    if type(metric).__name__.startswith("Binary") and len(shapes) > 1:
        raise ValueError(
            "a binary metric takes one score a sample. For two outputs, use task: multiclass, num_classes: 2."
        )
    collector = Collector({"": metric}, False, device, {})
    collector.add(example)
    # Many metrics refuse so few samples, or warn of them. An IndexError is a misfit at any number.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, RuntimeError, ZeroDivisionError):
        collector.compute()


def _check_needs_validation(state: TrainState) -> None:
    data, settings = state.data, state.config.eval
    needs: dict[str, object] = {
        "eval.only": settings.only and not data.tests,
        "eval.at_start": settings.at_start is True,
        "eval.metrics": settings.metrics and not data.tests,
        "eval.predictions": settings.predictions and not data.tests,
    }
    if settings.metric == "train/loss" or settings.metric.startswith(EVALUATION_PREFIXES):
        needs |= dict.fromkeys(_followers(state), True)
    for key in () if data.validations else filter(needs.get, needs):
        raise UsageError(f"{key} needs validation data, and this data has none. Add a validation set.")


def _followers(state: TrainState) -> Iterator[str]:
    """The settings that act on `eval.metric`."""
    if state.config.eval.patience:
        yield "eval.patience"
    for phase in (phase for phase in state.phases if phase.schedule.follows_metric):
        yield (
            f"scheduler={state.config.choices['scheduler']}" if phase.name == MAIN else f"phases.{phase.name}.scheduler"
        )


def _check_objective(state: TrainState, names: list[str]) -> None:
    """`names` are those of an evaluation's results, as far as they can be known beforehand."""
    settings, metric = state.config.eval, state.config.eval.metric
    emas = (False,) if state.config.train.ema_decay is None else (False, True)
    prefixes = [held_out.prefix(ema) for ema in emas for held_out in state.data.validations]
    known = [prefix + name for prefix in prefixes for name in names] + ["train/loss"]
    if metric not in known and not metric.startswith(EVALUATION_PREFIXES):
        known += _training_names(state)
    if state.evaluator.rolls_out and metric not in known and metric.endswith("/loss") and not any(_followers(state)):
        state.notes.append(f"no checkpoint is kept as the best, unless eval.metric names a metric such as {known[0]}")
        known.append(metric)
    state.known_objectives = set(known)
    # These names are known only at the first evaluation, which checks them.
    later = [f"{prefix}{name}/" for prefix in prefixes for name in settings.metrics]
    later += prefixes if finalizes_rows(state.learner.task) else []
    later += ["val/"] if state.hooks.listens_to("after_evaluation") else []
    may_be_logged = state.hooks.listens_to("after_update") and not metric.startswith(EVALUATION_PREFIXES)
    if not (metric in known or metric.startswith(tuple(later)) or may_be_logged):
        raise UsageError(unknown_metric(metric, known))


def _evaluation_names(evaluator: Evaluator, sums: Mapping[str, Any]) -> list[str]:
    task = evaluator.learner.task
    shapes = {name: torch.as_tensor(as_pair(value, 1)[0]).squeeze().shape for name, value in sums.items()}
    values = {name: 0.5 / math.sqrt(number) for number, name in enumerate(shapes, 1)}  # no difference is 0
    means = {name: torch.full(shape, values[name]) if shape else values[name] for name, shape in shapes.items()}
    derived = task.finalize(dict(means)) if means and hasattr(task, "finalize") and not finalizes_rows(task) else None
    return [*flat_numbers(means | (derived or {})), *evaluator.metrics]


def _training_names(state: TrainState) -> list[str]:
    """What the updates and the rollouts will log."""
    names = [f"rollout/{name}" for name in state.rollout_metrics]
    for phase in state.phases:
        own = ["loss", *state.trial.metrics]
        with calling(state, phase, training=True) as samples, contextlib.suppress(Failed):
            sums = samples.choose(0, size=2)[1]
            own += [*flat_numbers(sums.metrics), *sums.pairs]
        names += [phase.label("grad_norm"), *(phase.label("train", "") + name for name in dict.fromkeys(own))]
    return names

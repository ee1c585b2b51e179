"""Builds the model and the task of a run's base, to pair the run's own with."""

import contextlib
import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.build.carry import base_sizes
from trainer.build.fan_in import SummedAxes
from trainer.build.model import build_task, instantiate_model
from trainer.build.pretrained import stated_by
from trainer.build.widths import Pair, check_multipliers, pair_up
from trainer.config.instantiate import locate, parameters, without_pretrained
from trainer.config.layers import combine
from trainer.config.schema import Config
from trainer.engine.context import MAIN, Context
from trainer.engine.learner import Learner, as_module
from trainer.engine.no_trace import leaving_no_trace, unsaved_modules
from trainer.errors import UsageError
from trainer.loading.data import Data
from trainer.optim import _roles


def pair_with_base(config: Config, learner: Learner, data: Data) -> dict[Tensor, Pair]:
    """Empty unless the base has other widths."""
    if (base := base_sizes(config)) is None:
        return {}
    model_node, task_node = combine([config.model, base.model]), combine([config.task, base.task])
    if (model_node, task_node) == (config.model, config.task):
        return {}
    if "_target_" not in model_node or (base.task and "_target_" not in task_node):
        raise UsageError(
            "lr_scaling.base has to build a smaller model, and this one is an object. Give it by _target_."
        )
    has_own = "_target_" in task_node and any(True for _ in learner.task_module.parameters())
    try:
        model = instantiate_model(config, without_pretrained(model_node, for_checkpoint=False))
        task = build_task(data.with_sizes(task_node, "task"), model) if has_own else None
    except UsageError as error:
        raise UsageError(f"The model of lr_scaling.base cannot be built. {error}") from None
    summed = _summed_axes(model, learner.task if task is None else task, learner, data)
    pairs = pair_up(learner.model, model, summed)
    if pairs and "tuned_at" not in parameters(locate(config.model, "model")) and not stated_by(config.model):
        check_multipliers(learner.model, model, pairs)
    return (pair_up(learner.task_module, as_module(task), summed, "task") if task is not None else {}) | pairs


def _summed_axes(model: nn.Module, task: Any, own: Learner, data: Data) -> dict[Tensor, set[int]]:
    """Of the base's matrices that are in no known layer. One that a pass does not show is judged by its shape."""
    device = dataclasses.replace(own.device, torch=torch.device("cpu"), precision="fp32")
    base, (batch, ids) = Learner(model, task, device, False, None), data.example
    known = _roles.layouts(base).keys() | _roles.embeddings(base) | set(own.parameters())
    if not (bare := [p for p in base.parameters() if p not in known and not is_lazy(p) and p.ndim > 1]):
        return {}
    seen = SummedAxes(bare)
    with leaving_no_trace(base, unsaved_modules(base)), contextlib.suppress(Exception), torch.no_grad(), seen:
        base.eval().score(copy.deepcopy(batch), Context(0, 1, False, MAIN, 0, ids, device))
    return seen.axes

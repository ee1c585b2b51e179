"""Builds a model and a task from their configs."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.build.carry import base_sizes
from trainer.config.instantiate import instantiate, locate, parameters, required
from trainer.config.schema import Config
from trainer.engine.state import TrainState
from trainer.errors import UsageError, passed_through_users_code
from trainer.loading.seeding import seed_all
from trainer.optim.dtypes import DTYPES


def build_model(state: TrainState, is_needed_whole: bool) -> nn.Module:
    build = functools.partial(instantiate_model, state.config, model_node(state))
    by_rows = getattr(locate(state.config.model, "model"), "supports_sharded_init", False) and not is_needed_whole
    return state.strategy.build_model(build, by_rows)


def model_node(state: TrainState) -> dict[str, Any]:
    """The model's config, with the arguments that the engine gives it."""
    config, strategy = state.config, state.strategy
    target = locate(config.model, "model")
    # No part of the config, since a run may move to hardware of another precision.
    whole = config.model | (
        {"frozen_dtype": DTYPES[strategy.device.precision]} if "frozen_dtype" in parameters(target) else {}
    )
    if (base := base_sizes(config)) and base.model and "tuned_at" in parameters(target):
        whole["tuned_at"] = base.model
    return whole


def instantiate_model(config: Config, node: Mapping[str, Any]) -> nn.Module:
    seed_all(config.seed)  # as torch.manual_seed(seed) would, just before the model is made
    try:
        return instantiate(node, "model")
    except (ValueError, TypeError) as error:
        if passed_through_users_code(error):
            raise
        raise UsageError(f"model={config.choices['model']}: {error}") from None


def build_task(node: Mapping[str, Any], model: nn.Module | None) -> Any:
    """A function of (model, batch) or (model, batch, context) is the task. Any other target makes one."""
    if takes_model(node):
        node = {**node, "model": model}
    task = instantiate({"_partial_": _is_the_task(node), **node}, "task")
    if not callable(task):
        raise UsageError(f"task._target_={node['_target_']} must give something callable as task(model, batch).")
    return task


def takes_model(node: Mapping[str, Any]) -> bool:
    """Whether the task is made from the new model, as one is that copies it for a teacher."""
    is_open = "_target_" in node and node.keys().isdisjoint({"model", "_args_", "_partial_"})
    return is_open and "model" in required(locate(node, "task")) and not _is_the_task(node)


def _is_the_task(node: Mapping[str, Any]) -> bool:
    target = locate(node, "task")
    return not isinstance(target, type) and sum(name not in node for name in required(target)) in (2, 3)

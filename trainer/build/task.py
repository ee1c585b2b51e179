"""Builds a task from its config."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.config.instantiate import instantiate, locate, required
from trainer.errors import UsageError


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

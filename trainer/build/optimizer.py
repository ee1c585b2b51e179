"""Builds an optimizer and its parameter groups."""

import contextlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config import schema
from trainer.config.instantiate import instantiate, locate, parameters, required
from trainer.engine.learner import Learner
from trainer.errors import UsageError, passed_through_users_code
from trainer.optim._base import BaseOptimizer
from trainer.optim.groups import param_groups
from trainer.plan.scaling import ADAM

Groups = list[dict[str, Any]]


def scaling_rule(settings: schema.Optimizer, key: str) -> schema.ScalingRule | None:
    """The one that the config or the target states. torch's own optimizers cannot."""
    target = locate(settings.node, key)
    if settings.scaling_rule is None and hasattr(target, "scaling_rule"):
        return (stated := target.scaling_rule(settings.node)) and schema.ScalingRule(**stated)
    of_torch = {torch.optim.AdamW: ADAM, torch.optim.SGD: schema.ScalingRule(batch="linear")}
    return settings.scaling_rule or of_torch.get(target)


def first_matches(rules: Sequence[schema.Rule], names: Mapping[Tensor, list[str]]) -> dict[Tensor, schema.Rule]:
    """The rule that decides on each parameter that has one."""
    return {
        p: rule for rule in reversed(rules) for p in names if any(fnmatchcase(name, rule.match) for name in names[p])
    }


def build_groups(
    settings: schema.Optimizer, key: str, no_decay: bool, rules: Sequence[schema.Rule], learner: Learner, lr: float
) -> tuple[Groups, set[Tensor]]:
    """Groups of the parameters that require gradients now, and those of them with a decay of their own."""
    target, names = locate(settings.node, key), learner.parameter_names()
    try:
        groups = param_groups(
            learner.model,
            learner.task_module,
            lr=lr,
            weight_decay=None,
            no_decay=no_decay,
            rules=[
                r.model_dump(exclude={"optional", "start_step"})
                for r in rules
                if not r.optional or first_matches([r], names)
            ],
            **(target.group_options(settings.node) if hasattr(target, "group_options") else {}),
        )
    except ValueError as error:
        raise UsageError(str(error)) from None
    decay = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    return [decay | group for group in groups], {
        p for group in groups if "weight_decay" in group for p in group["params"]
    }


def build_optimizer(settings: schema.Optimizer, key: str, label: str, groups: Groups, lr: float) -> Optimizer:
    """`label` names the optimizer in messages."""
    target, name = locate(settings.node, key), settings.node["_target_"]
    node = {argument: value for argument, value in settings.node.items() if argument != "_partial_"}
    # In the groups already, but some optimizers require them, and torch's check them.
    for argument, value in (("lr", lr), ("weight_decay", settings.weight_decay)):
        if argument in parameters(target) and value is not None:
            node[argument] = value
    if "closure" in required(getattr(target, "step", None)) or _needs_closure(node, key, groups[0]):
        raise UsageError(f"{name} needs a closure, to compute the loss several times per update. Choose another.")
    try:
        optimizer = instantiate(node, key, groups)
    except (ValueError, TypeError) as error:
        if passed_through_users_code(error):
            raise
        raise UsageError(f"{label}: {_explain(error)}") from None
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"{key}._target_={name} gives a {type(optimizer).__name__}, not a torch Optimizer.")
    if "weight_decay" not in optimizer.defaults and any(group.get("weight_decay") for group in groups):
        raise UsageError(f"{key}.weight_decay has no effect: {name} has no weight decay. Leave it out.")
    return optimizer


def _needs_closure(node: Mapping[str, Any], key: str, group: Mapping[str, Any]) -> bool:
    """Many declare it optional, as SAM does. So a second one is tried on a matrix of its own, without and with."""
    target = locate(node, key)
    if isinstance(target, type) and (issubclass(target, BaseOptimizer) or target.__module__.startswith("torch.")):
        return False

    def can_step(with_closure: bool) -> bool:
        weight = torch.eye(2, device=group["params"][0].device, requires_grad=True)

        def closure() -> Tensor:
            with torch.enable_grad():
                (loss := weight.square().sum()).backward()
            return loss

        with contextlib.suppress(Exception):
            optimizer = instantiate(node, key, [{**group, "params": [weight], "param_names": ["weight"]}])
            closure()
            optimizer.step(*([closure] if with_closure else []))
            return True
        return False

    return not can_step(with_closure=False) and can_step(with_closure=True)


def _explain(error: Exception) -> str:
    if "only supports 2D" in str(error):
        return (
            f"{error}. torch.optim.Muon takes matrices only, and a model also has vectors such as biases and norms. "
            "Use optimizer=gmuon, which gives those to AdamW, or freeze them with param_groups.rules."
        )
    return str(error)

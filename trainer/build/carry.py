"""Transfers settings from a base run: the initial weights, and the learning rate, decay and eps of each group."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.build.optimizer import Groups, scaling_rule
from trainer.build.widths import Pair
from trainer.config.instantiate import locate, parameters
from trainer.config.schema import BaseRun, Config, Optimizer, Rule
from trainer.engine.phase import Carried
from trainer.errors import UsageError
from trainer.parallel.strategy import Strategy
from trainer.plan.run import Plan
from trainer.plan.scaling import ADAM, Factors, Growth, width_factors

_KINDS = {"input": "inputs and vectors", "hidden": "hidden matrices", "head": "heads"}


def base_sizes(config: Config) -> BaseRun | None:
    """The run that the widths are measured against: `lr_scaling.base`, or else that of the default learning rate."""
    default = config.optimizer.default_lr
    return config.lr_scaling.base or (BaseRun(model=default.model) if default and default.model else None)


def default_base(config: Config) -> dict[str, Any] | None:
    """The sizes at which the default learning rate is right, if the model knows them and the run takes that rate."""
    optimizer, rule = config.optimizer, scaling_rule(config.optimizer, "optimizer")
    can_carry = rule and rule.hidden is not None and "_target_" in config.model and not config.phases
    is_default = optimizer.uses_default_lr and not absolute_lr_key(config.scheduler.node)
    is_wanted = can_carry and is_default and config.lr_scaling.base is None
    sizes = getattr(locate(config.model, "model"), "default_base", None) if is_wanted else None
    return sizes and sizes(config.model)


def absolute_lr_key(scheduler: Any) -> str | None:
    """The key by which a torch scheduler's config, or one nested in it, gives all groups the same learning rate."""
    if isinstance(scheduler, Mapping):
        if name := next(filter(scheduler.get, ("eta_min", "min_lr", "base_lr", "max_lr")), None):
            return name
        scheduler = list(scheduler.values())
    return next(filter(None, map(absolute_lr_key, scheduler)), None) if isinstance(scheduler, list) else None


@torch.no_grad()
def rescale(pairs: Mapping[Tensor, Pair], kept: Collection[Tensor], strategy: Strategy) -> None:
    """Gives the initial weights the spread that follows from their partners'. Constants, such as gains, stay."""
    own = [p for p in pairs if p not in kept and p.is_floating_point()]
    if not own:
        return
    for p, shard, sums in zip(own, strategy.local_shards(own), strategy.sum_over_shards(own, _sums), strict=True):
        partner = pairs[p].partner
        ours, theirs = _spread(sums, p.numel()), _spread(_sums(partner), partner.numel())
        if ours and theirs:
            shard.mul_(theirs * pairs[p].growth.std / ours)


def _sums(values: Tensor) -> Tensor:
    """In float64, so that shards add up to the same factor as the whole."""
    values = values.detach().cpu().double()
    return torch.stack([values.sum(), values.square().sum()])


def _spread(sums: Tensor, count: int) -> float:
    """The standard deviation, or 0 for values that do not lie around zero."""
    mean, mean_square = (sums / max(count, 1)).tolist()
    variance = mean_square - mean**2
    return math.sqrt(variance) if variance > mean**2 else 0.0


def carry_groups(
    groups: Groups,
    pairs: Mapping[Tensor, Pair],
    rule_of: Mapping[Tensor, Rule],
    settings: Optimizer,
    key: str,
    plan: Plan,
) -> tuple[Groups, dict[str, Carried]]:
    """Splits groups that have the base's values by how they have grown, and applies those.

    Without `lr_scaling.base` only the peak learning rate is a default, so decay, eps and other rates stay as given.
    """
    scaling = scaling_rule(settings, key)
    if not (pairs or plan.base):
        return groups, {}
    if scaling is None or (pairs and scaling.hidden is None):
        raise UsageError(
            f"lr_scaling.base has no rule for the width under {settings.node['_target_']}, only for the batch and the "
            "length. Use adamw, schedule_free or one of the Muons, or tune at the run's own width."
        )
    defaults = {name: p.default for name, p in parameters(locate(settings.node, key)).items()} | settings.node
    result: Groups = []
    carried: dict[str, Carried] = {}
    for group in groups:
        rule, is_adam = rule_of.get(group["params"][0]), group.get("algorithm") == "adam"
        has_own_lr = (rule and rule.lr is not None) or (is_adam and settings.node.get("adamw_lr") is not None)
        follows_width = plan.base is not None or not has_own_lr
        parts: dict[Growth | None, list[int]] = {}
        for index, p in enumerate(group["params"]):
            parts.setdefault(pairs[p].growth if p in pairs else None, []).append(index)
        for growth, indices in parts.items():
            of_width = width_factors(growth, ADAM if is_adam else scaling) if growth and follows_width else Factors()
            name = group["name"] + (f"_{growth.role}" if len(parts) > 1 and growth and growth.role != "input" else "")
            name += f"_{len(result)}" * (name in carried)
            on = {"lr": plan.lr_factor * of_width.lr}
            on |= {"weight_decay": plan.decay_factor / of_width.lr, "eps": of_width.eps} if plan.base else {}
            values: dict[str, Any] = {setting: group.get(setting, defaults.get(setting)) for setting in on}
            on = {setting: on[setting] for setting, value in values.items() if isinstance(value, int | float)}
            lists = {k: [group[k][i] for i in indices] for k in ("params", "param_names", "layouts") if k in group}
            result.append(group | lists | {"name": name} | {setting: values[setting] * on[setting] for setting in on})
            width = f"{_KINDS[growth.role]} at {growth.m:.3g} times the width" if growth else "the same width"
            carried[name] = Carried(on, width + (f", initial weights × {growth.std:.3g}" if growth else ""))
    return result, carried

"""Builds the optimizer and its parameter groups."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch.optim import Optimizer

from trainer.config.instantiate import instantiate, is_ours, locate, parameters, required
from trainer.config.schema import Config
from trainer.engine.learner import Learner
from trainer.errors import UsageError
from trainer.hardware.ranks import Ranks
from trainer.optim.groups import param_groups
from trainer.optim.muon import MuonBase
from trainer.optim.newton_schulz import fastest_dtype


def build_optimizer(config: Config, learner: Learner, peak_lr: float, ranks: Ranks) -> Optimizer:
    settings, device = config.optimizer, learner.device.torch
    target = locate(settings.node, "optimizer")
    name, takes = settings.node["_target_"], parameters(target)
    if isinstance(target, type) and "closure" in required(getattr(target, "step", None)):
        raise UsageError(f"{name} needs a closure, to compute the loss several times per update. Choose another.")
    is_muon = isinstance(target, type) and issubclass(target, MuonBase)
    if is_muon and settings.node.get("ns_dtype", takes["ns_dtype"].default) == "auto":
        # Written back, so that a resumed run keeps the choice.
        is_fp32 = config.hardware.precision == "fp32"
        settings.node["ns_dtype"] = "fp32" if is_fp32 else fastest_dtype(device)

    node = {key: value for key, value in settings.node.items() if key != "_partial_"}
    # In the groups already, but some optimizers require them, and torch's check them.
    for key, value in (("lr", peak_lr), ("weight_decay", settings.weight_decay)):
        if key in takes and value is not None:
            node[key] = value
    try:
        groups = param_groups(
            learner.model,
            learner.task_module,
            lr=peak_lr,
            weight_decay=settings.weight_decay,
            no_decay=config.param_groups.no_decay,
            rules=_rules(config, learner),
            matrices=(node.get("matrices") or "hidden") if is_muon else None,
            adamw_lr=node.get("adamw_lr") if is_muon else None,
        )
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not groups:
        raise UsageError("There is nothing to train: every parameter is frozen, or the model has none.")
    try:
        optimizer = instantiate(node, "optimizer", groups)
    except (ValueError, TypeError) as error:
        if not (is_ours(node) or name.startswith("torch.")):
            raise
        raise UsageError(f"optimizer={config.choices['optimizer']}: {_explain(error)}") from None
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer._target_={name} gives a {type(optimizer).__name__}, not a torch Optimizer.")
    if "weight_decay" not in optimizer.defaults and any(group.get("weight_decay") for group in groups):
        raise UsageError(f"optimizer.weight_decay has no effect: {name} has no weight decay. Leave it out.")
    if isinstance(optimizer, MuonBase):
        if ranks.size > 1:
            optimizer.distribute()
        if config.hardware.compile and device.type == "cuda":
            optimizer.compile()
    return optimizer


def _rules(config: Config, learner: Learner) -> list[Mapping[str, Any]]:
    names = [name.removeprefix("model.") for name, _ in learner.modules.named_parameters(remove_duplicate=False)]
    return [
        rule.model_dump(exclude={"optional"})
        for rule in config.param_groups.rules
        if not rule.optional or any(fnmatchcase(name, rule.match) for name in names)
    ]


def _explain(error: Exception) -> str:
    if "only supports 2D" in str(error):
        return (
            f"{error}. torch.optim.Muon takes matrices only, and a model also has vectors such as biases and norms. "
            "Use optimizer=gmuon, which gives those to AdamW, or freeze them with param_groups.rules."
        )
    return str(error)

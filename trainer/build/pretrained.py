"""What follows from first weights that are trained already: no learning rate for scratch, and their own inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.build.optimizer import first_matches
from trainer.config.instantiate import locate, parameters
from trainer.config.schema import Config
from trainer.engine.learner import Learner
from trainer.engine.phase import MAIN, Phase, config_key
from trainer.errors import UsageError


def pretrained_parameters(config: Config, learner: Learner, task_is_loaded: bool) -> set[Tensor]:
    """Those of `train.init_from`, and of every part that its config or its own attributes call pretrained."""
    found: set[Tensor] = set(learner.task_module.parameters() if task_is_loaded else ())
    is_stated = True if config.train.init_from else _stated_by(config.model)
    for root, stated in ((learner.model, is_stated), (learner.task_module, None)):
        if stated is None:
            found.update(p for part in _pretrained_parts(root) for p in part.parameters())
        elif stated:
            found.update(root.parameters())
    return found


def _stated_by(node: Mapping[str, Any]) -> bool | None:
    """By the conventions of timm, torchvision and transformers. None if the node does not say."""
    if "_target_" not in node:
        return None
    target = locate(node, "model")
    default = parameters(target).get("pretrained")
    if isinstance(flag := node.get("pretrained", default and default.default), bool | str):
        return bool(flag)
    inner = (_stated_by(value) for value in node.values() if isinstance(value, Mapping))
    is_torchvision = node["_target_"].startswith("torchvision.") and bool(node.get("weights"))
    return is_torchvision or node["_target_"].endswith(".from_pretrained") or any(inner) or None


def _pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(flag := getattr(module, "pretrained", None), bool):
        yield from [module] if flag else []
    elif getattr(module, "name_or_path", None):  # a model of transformers that came from a name or a folder
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def check_learning_rates(
    config: Config, stated: Collection[str], learner: Learner, phases: Sequence[Phase], pretrained: set[Tensor]
) -> None:
    """Refuses a default learning rate for pretrained weights, which a few updates at it can destroy."""
    names = learner.parameter_names()
    own_rate = {p for p, rule in first_matches(config.param_groups.rules, names).items() if rule.lr is not None}
    for phase in phases:
        key = config_key(phase.name, "optimizer")
        optimizer = config.optimizer if phase.name == MAIN else config.phases[phase.name].optimizer
        is_chosen = f"{key}.{'lr' if optimizer.lr else 'blr'}" in stated
        if not is_chosen and any(p in pretrained and p not in own_rate for p in phase.moving_parameters()):
            origin = "come from train.init_from" if config.train.init_from else "are pretrained"
            raise UsageError(
                f"The weights {origin}, and {phase.plan.peak_lr:.3g} is a learning rate for training from scratch, "
                f"which can destroy them. Set {key}.lr. With AdamW, usual values are 2e-5 for all weights of a "
                "language model, 2e-4 for LoRA, and 1e-4 to 1e-3 for an image model."
            )


def with_models_normalisation(config: Config, stated: Collection[str]) -> Config:
    """Gives the data options the arguments that the model's `data_defaults` asks for, unless the user has set them."""
    ask = getattr(locate(config.model, "model"), "data_defaults", None) if "_target_" in config.model else None
    if ask is None:
        return config

    def changed(node: Any, key: str) -> Any:
        if not isinstance(node, Mapping):
            return node
        takes = parameters(locate(node, key)) if "_target_" in node else {}
        values = {name: node.get(name, parameter.default) for name, parameter in takes.items()}
        # A transform may have a `mean` too, but takes no `like`.
        wanted = ask(config.model, values) if "like" in takes else {}
        own = {name: value for name, value in wanted.items() if f"{key}.{name}" not in stated}
        return {name: changed(value, f"{key}.{name}") for name, value in node.items()} | own

    return config.with_values({"data": changed(config.data, "data")})


def check_same_meaning(saved: Mapping[str, Any], now: Mapping[str, Any], is_only_scored: bool) -> None:
    """Refuses data whose numbers mean something else than they did to the weights of `train.init_from`."""
    for name in ("alphabet", "class_names", "mean", "std") if is_only_scored else ("alphabet",):
        if name in saved and name in now and saved[name] != now[name]:
            raise UsageError(
                f"The weights of train.init_from were trained with another {name}: {saved[name]!r:.60}, and the data "
                f"has {now[name]!r:.60}. Use data that agrees; to score them, use resume=RUN eval.only=true "
                "data.test_path=PATH."
            )

"""Which of a run's initial weights are trained already."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.build.optimizer import first_matches
from trainer.config.instantiate import locate, parameters
from trainer.config.schema import Config
from trainer.engine.frozen_parts import fingerprint
from trainer.engine.learner import Learner

_ZOOS = r"(timm|torchvision|transformers|diffusers)\.models\.|open_clip\.|segmentation_models_pytorch\."


def pretrained_parameters(config: Config, learner: Learner, task_is_loaded: bool) -> set[Tensor]:
    """Those of `train.init_from`, and of every part that its config or its own attributes call pretrained."""
    found: set[Tensor] = set(learner.task_module.parameters() if task_is_loaded else ())
    is_stated = True if config.train.init_from else stated_by(config.model)
    for root, stated in ((learner.model, is_stated), (learner.task_module, None)):
        if stated is None:
            found.update(p for part in pretrained_parts(root) for p in part.parameters())
        elif stated:
            found.update(root.parameters())
    return found


def stated_by(node: Mapping[str, Any]) -> bool | None:
    """By the conventions of timm, torchvision and transformers. None if the node does not say."""
    if "_target_" not in node:
        return None
    target = locate(node, "model")
    default = parameters(target).get("pretrained")
    if isinstance(flag := node.get("pretrained", default and default.default), bool | str):
        return bool(flag)
    inner = (stated_by(value) for value in node.values() if isinstance(value, Mapping))
    if node["_target_"].startswith("torchvision."):
        return bool(node.get("weights") or node.get("weights_backbone", "weights_backbone" in parameters(target)))
    if node["_target_"].startswith(("transformers.", "diffusers.")):
        return node["_target_"].endswith(".from_pretrained")
    return node["_target_"].endswith(".from_pretrained") or any(inner) or None


def pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(flag := getattr(module, "pretrained", None), bool):
        yield from [module] if flag else []
    elif getattr(module, "name_or_path", None):  # a model of transformers that came from a name or a folder
        yield module
    else:
        for child in module.children():
            yield from pretrained_parts(child)


def zoo_parameters(config: Config, learner: Learner) -> set[Tensor]:
    """Those of a library's models. Their weights may be trained already, and the object does not say."""

    def within(module: nn.Module) -> Iterator[Tensor]:
        if getattr(module, "pretrained", None) is not False:
            is_zoo = any(re.match(_ZOOS, kind.__module__) for kind in type(module).__mro__)
            yield from module.parameters() if is_zoo else (p for part in module.children() for p in within(part))

    return {*within(learner.task_module), *(within(learner.model) if stated_by(config.model) is None else ())}


def frozen_task_parts(config: Config, learner: Learner) -> dict[str, str]:
    """The fingerprints of the task's modules that are pretrained and frozen, by name."""
    task, names = learner.task_module, learner.parameter_names()
    frozen = {p for p, rule in first_matches(config.param_groups.rules, names).items() if rule.frozen}
    nodes = {name: node for name, node in config.task.items() if isinstance(node, Mapping)}
    parts = {*pretrained_parts(task), *(part for name, part in task.named_children() if stated_by(nodes.get(name, {})))}
    found: dict[str, str] = {}
    for name, part in task.named_modules():
        own = list(part.parameters())
        is_frozen = own and all((p in frozen or not p.requires_grad) and not (p.is_meta or is_lazy(p)) for p in own)
        is_tasks_alone = all(alias.startswith(f"task.{name}.") for p in own for alias in names[p])
        if (
            part in parts
            and is_frozen
            and is_tasks_alone
            and not name.startswith(tuple(f"{other}." for other in found))
        ):
            found[name] = fingerprint(part)
    return found

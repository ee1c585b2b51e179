"""Which of a run's first weights are trained already."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.build.optimizer import first_matches
from trainer.config.instantiate import locate, parameters
from trainer.config.schema import Config
from trainer.engine.frozen_parts import fingerprint
from trainer.engine.learner import Learner
from trainer.parallel.running_statistics import has_statistics

_BATCHES_OF_TRAINING = 100  # fewer may be a try of the model's shapes


def pretrained_parameters(config: Config, learner: Learner, task_is_loaded: bool) -> set[Tensor]:
    """Those of `train.init_from`, and of every part that its config or its own attributes call pretrained."""
    found: set[Tensor] = set(learner.task_module.parameters() if task_is_loaded else ())
    is_stated = True if config.train.init_from else stated_by(config.model)
    for root, stated in ((learner.model, is_stated), (learner.task_module, None)):
        if stated is None:
            found.update(p for part in pretrained_parts(root) for p in part.parameters())
            found.update(_beside_trained_statistics(root))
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
    is_torchvision = node["_target_"].startswith("torchvision.") and bool(node.get("weights"))
    return is_torchvision or node["_target_"].endswith(".from_pretrained") or any(inner) or None


def pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(flag := getattr(module, "pretrained", None), bool):
        yield from [module] if flag else []
    elif getattr(module, "name_or_path", None):  # a model of transformers that came from a name or a folder
        yield module
    else:
        for child in module.children():
            yield from pretrained_parts(child)


def _beside_trained_statistics(root: nn.Module) -> Iterator[Tensor]:
    """The parameters of the layers whose BatchNorm has been trained. torchvision's first weights count no batches."""
    for parent in root.modules() if getattr(root, "pretrained", None) is not False else ():
        for norm in filter(has_statistics, parent.children()):
            mean, batches = (getattr(norm, name, None) for name in ("running_mean", "num_batches_tracked"))
            if (
                mean is not None
                and not mean.is_meta
                and mean.any()
                and not 0 < int(batches or 0) < _BATCHES_OF_TRAINING
            ):
                yield from (norm if parent is root else parent).parameters()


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

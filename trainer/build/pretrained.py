"""What follows from first weights that are trained already: no learning rate for scratch, and their own inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.build.optimizer import first_matches
from trainer.config.instantiate import locate, parameters
from trainer.config.schema import Config
from trainer.engine.context import MAIN
from trainer.engine.frozen_parts import fingerprint
from trainer.engine.learner import Learner
from trainer.engine.phase import Phase, config_key
from trainer.errors import UsageError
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


def check_same_split(saved: Mapping[str, Any], now: Mapping[str, Any], source: str) -> None:
    """Refuses to validate on what the weights of `source` were trained on. Both are nodes of `data`."""
    is_same_source = "_target_" in now and all(saved.get(key) == now.get(key) for key in ("_target_", "path"))
    if not is_same_source or now.get("val_path") or not _share_held_out(now) or "val_fraction" not in saved:
        return
    keys = []
    if _share_held_out(now) > _share_held_out(saved):  # a smaller share of the same draw lies within the larger
        keys.append("val_path" if saved.get("val_path") else "val_fraction")
    if _share_held_out(saved) and saved.get("split_seed") != now.get("split_seed"):
        keys.append("split_seed")
    if keys:
        same = " ".join(f"data.{key}={'null' if saved.get(key) is None else saved[key]}" for key in keys)
        raise UsageError(
            f"The weights of {source} were trained on this data with another split, and so on samples "
            f"that are now held out. Set {same}."
        )


def _share_held_out(node: Mapping[str, Any]) -> float:
    """Of the data at `path`. Where `val_fraction` is null, it is a tenth."""
    fraction = node.get("val_fraction")
    return 0 if node.get("val_path") else 0.1 if fraction is None else fraction


def check_same_meaning(saved: Mapping[str, Any], now: Mapping[str, Any], source: str, names: Sequence[str]) -> None:
    """Refuses data whose numbers mean something else than they did to the weights of `source`."""
    for name in names:
        if name in saved and name in now and saved[name] != now[name]:
            raise UsageError(
                f"The weights of {source} were trained with another {name}: {saved[name]!r:.60}, and the data "
                f"has {now[name]!r:.60}. Use data that agrees; to score them, use resume=RUN eval.only=true "
                "data.test_path=PATH."
            )

"""Turns the config that a user's script holds into a request, so that it gets the rules of the command line."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.compose import Composer
from trainer.config.hydra_bridge import compose_plainly, plain_list
from trainer.config.layers import OPTION_GROUPS, Request, Typed, flatten, merge
from trainer.config.overrides import spell


def adopt(cfg: DictConfig, hydra: Any) -> tuple[Composer, Request]:
    """`hydra` is the node that tells how `cfg` was composed, or None.

    Hydra has merged the layers, so they are composed again. Whatever else is in `cfg` counts as typed.
    """
    values = _plain(cfg)
    if hydra is not None and {"optimizer", "hardware"} <= hydra.runtime.choices.keys() & values.keys():
        theirs = [s for s in hydra.runtime.config_sources if s.provider in ("main", "command-line")]
        composer = Composer(
            None, hydra.job.config_name, [(s.provider, f"{s.schema}://{s.path}") for s in theirs], hydra.runtime.cwd
        )
        lines = [*plain_list(hydra.overrides.hydra), *plain_list(hydra.overrides.task)]
        request = composer.request(lines)
        composed = _plain(compose_plainly(composer, lines))
        picks = {g: name for g, name in request.choices.items() if name and hydra.runtime.choices.get(g, name) != name}
        unlike = {g: name for g, name in picks.items() if g not in request.picked} | _differences(request, composed)
        shown = ", ".join(f"{key}={value}" for key, value in unlike.items())
        notes = [f"by the rules for layers, and unlike in the script's cfg: {shown}"] if unlike else []
        request = replace(request, notes=notes, unlike_cfg=unlike)
    else:
        composer = Composer(cwd="." if hydra is None else hydra.runtime.cwd)
        request = _nearest_options(composer, values)
        composed = request.base
    changes = [Typed(key, value, f"++{key}={spell(value)}", adds=True) for key, value in _changes(composed, values)]
    changes = [change for change in changes if not _is_only_resolved(change, composed, cfg)]
    lines = [*request.lines, *(change.line for change in changes)]
    return composer, replace(request, typed=[*request.typed, *changes], lines=lines)


def _plain(cfg: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(cfg, enum_to_str=True)
    return {key: value for key, value in values.items() if key != "hydra"}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in new.items():
        before = old.get(key, ...)
        is_section = isinstance(value, dict) and isinstance(before, dict) and all(str(k).isidentifier() for k in value)
        if is_section and value.get("_target_", before.get("_target_")) == before.get("_target_"):
            yield from _changes(before, value, f"{prefix}{key}.")
        elif value != before:
            yield f"{prefix}{key}", value


def _is_only_resolved(change: Typed, composed: Mapping[str, Any], cfg: DictConfig) -> bool:
    """Whether the script has only called `OmegaConf.resolve`."""
    if "${" not in str(dict(flatten(composed)).get(change.key)):
        return False
    reference = OmegaConf.create(dict(composed))
    OmegaConf.copy_cache(cfg, reference)
    try:
        return bool(OmegaConf.select(reference, change.key) == change.value)
    except OmegaConfBaseException:
        return False


def _differences(request: Request, composed: Mapping[str, Any]) -> dict[str, Any]:
    """The values that our layers give otherwise than Hydra has given them to the script."""
    seen = dict(flatten(composed))
    ours = flatten(merge(request, strict=False).values)
    return {key: value for key, value in ours if value is not None and seen.get(key, value) != value}


def _nearest_options(composer: Composer, values: Mapping[str, Any]) -> Request:
    """A request with the shipped options that `values` resembles. A node like none of them goes by its target."""
    picks, foreign = [], {}
    for group in OPTION_GROUPS:
        node = values.get(group)
        if isinstance(node, dict) and "_target_" in node:
            options = {name: composer.read(f"{group}/{name}") for name in composer.options(group, []) or []}
            alike = [name for name, option in options.items() if option.get("_target_") == node["_target_"]]
            if alike:
                picks.append(f"{group}={min(alike, key=lambda name: len(list(_changes(options[name], node))))}")
            else:
                foreign[group] = {"_target_": node["_target_"]}
        elif isinstance(node, dict) and group == "data" and "train" in node:
            foreign[group] = {}
    request = composer.request(picks)
    names = {group: str(node.get("_target_", "own")) for group, node in foreign.items()}
    return replace(request, base=request.base | foreign, choices=request.choices | names)

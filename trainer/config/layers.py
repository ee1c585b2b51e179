"""Merges the layers: group options, recipe, experiment, command line. Plain data throughout."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.errors import UsageError, suggest

# Groups whose keys are the arguments of the chosen option.
OPTION_GROUPS = ("optimizer", "scheduler", "model", "data", "task", "tracker")
_ENGINE_KEYS: dict[str, dict[str, Any]] = {
    "optimizer": {"lr": None, "blr": None, "weight_decay": None},
    "scheduler": {"interval": "step"},
    "data": {"collate": None},
}
# The user names what is below these keys, so nothing there needs a `+`.
_OPEN = ("eval.metrics.", "hooks.", "phases.", "tracker.", "data.test.", "data.val_sets.")
WARMUP_LENGTHS = ("warmup_steps", "warmup_epochs", "warmup_ratio")
_ALTERNATIVES = (
    ("optimizer", ("lr", "blr")),
    ("train", ("max_steps", "max_epochs")),
    ("scheduler", WARMUP_LENGTHS),
    ("scheduler", ("start_lr", "warmup_from_zero")),
    ("scheduler", ("decay_end_steps", "decay_end_epoch", "decay_end_offset")),
    ("scheduler", ("final_lr", "final_lr_ratio")),
)


@dataclass(frozen=True)
class Typed:
    key: str
    value: Any
    line: str
    adds: bool = False
    deletes: bool = False


@dataclass(frozen=True)
class Layer:
    name: str
    values: dict[str, Any]
    owners: dict[str, str]  # group -> the option that the layer's values were written for


@dataclass(frozen=True)
class Request:
    base: dict[str, Any]
    layers: list[Layer]
    typed: list[Typed]
    choices: dict[str, str | None]
    picked: set[str]  # groups chosen on the command line
    lines: list[str]


@dataclass
class Merged:
    values: dict[str, Any]
    notes: list[str] = field(default_factory=list)


def merge(request: Request, strict: bool = True, keep_batch: bool = False) -> Merged:
    """The merged values, with interpolations left in. Unless `strict`, mistakes are passed over."""
    merged = Merged(copy.deepcopy(request.base))
    values = merged.values
    for group, keys in _ENGINE_KEYS.items():
        values[group] = {**values.get(group, {}), **{k: values[group].get(k, v) for k, v in keys.items()}}
    history = [("the chosen options", copy.deepcopy(values))]
    for layer in request.layers:
        own = _own_values(layer, request.choices, merged.notes)
        _apply_rules(values, own, keep_batch)
        _update(values, own)
        history.append((layer.name, own))

    top: dict[str, Any] = {}
    for typed in request.typed:
        if "." in typed.key or isinstance(typed.value, dict):
            _update(top, _nested(typed.key, None if typed.deletes else typed.value))
    _apply_rules(values, top, keep_batch)
    for typed in request.typed:
        try:
            _set(values, typed, request.choices)
        except UsageError:
            if strict:
                raise
    history.append(("the command line", top))

    phases = [f"phases.{name}." for name in _section(values, "phases")]
    for prefix in ("", *phases):
        for group in ("optimizer", "scheduler"):
            if node := _section(values, prefix + group):
                node |= {key: value for key, value in _ENGINE_KEYS[group].items() if key not in node}
        for section, alternatives in _ALTERNATIVES:
            _choose(_section(values, prefix + section), prefix + section, alternatives, history, strict)
    values["choices"] = dict(request.choices)
    return merged


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}


def _section(values: Any, key: str) -> dict[str, Any]:
    """The dictionary at a dotted key, or an empty one."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def _own_values(layer: Layer, choices: Mapping[str, str | None], notes: list[str]) -> dict[str, Any]:
    """The layer's values, less those that were written for an option that is not the chosen one."""
    own = copy.deepcopy(layer.values)
    per_option = own.pop("per_option", None) or {}
    if unknown := set(per_option) - set(OPTION_GROUPS):
        raise UsageError(f"{layer.name}: per_option.{min(unknown)} must be one of {', '.join(OPTION_GROUPS)}.")
    for group in OPTION_GROUPS:
        owner, chosen = layer.owners.get(group), choices[group]
        if chosen is None:  # an optional group that the layer may fill by itself
            continue
        by_option = per_option.get(group, {})
        _update(by_option, {str(owner): own.pop(group, None) or {}})
        own[group] = by_option.get(chosen) or {}
        dropped = [key for key in by_option[str(owner)] if key not in own[group]]
        if dropped:
            notes.append(
                f"{layer.name}: dropped {group}.{', '.join(dropped)}: written for {group}={owner}, not {chosen}"
            )
    return own


def _apply_rules(below: dict[str, Any], layer: Mapping[str, Any], keep_batch: bool) -> None:
    """Clears what the keys of `layer` make obsolete in the layers `below` it."""
    if "metric" in (layer.get("eval") or {}):
        below["eval"]["mode"] = None
    train = below["train"]
    given = {key for key, value in (layer.get("train") or {}).items() if value is not None}
    if "effective_batch_size" in given or (keep_batch and given & {"batch_size", "grad_accum"}):
        train["batch_size" if "grad_accum" in given else "grad_accum"] = None
    elif given & {"batch_size", "grad_accum"}:
        if train["batch_size"] is None and isinstance(train["effective_batch_size"], int):
            train["batch_size"] = -(-train["effective_batch_size"] // (train["grad_accum"] or 1))
        train["effective_batch_size"] = None


def _update(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        old = values.get(key)
        is_patch = isinstance(value, Mapping) and isinstance(old, dict)
        if is_patch and value.get("_target_", values[key].get("_target_")) == values[key].get("_target_"):
            _update(values[key], value)
        elif is_patch and key in OPTION_GROUPS:
            values[key].update(copy.deepcopy(value))
        else:
            values[key] = copy.deepcopy(value)


def _set(values: dict[str, Any], typed: Typed, choices: Mapping[str, str | None]) -> None:
    *parents, last = path = typed.key.split(".")
    node: Any = values
    is_open = f"{typed.key}.".startswith(_OPEN)
    adds = typed.adds or (is_open and not typed.deletes)
    for depth, part in enumerate(path):
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            place: Any = int(part)
        elif isinstance(node, dict) and (part in node or adds or not node or "rules" in parents):
            place = part
        else:
            raise UsageError(_unknown_key(typed, values, choices))
        if depth < len(parents):
            if isinstance(node, dict) and node.get(place) is None and (adds or last == "_target_"):
                node[place] = {}
            node = node.get(place) if isinstance(node, dict) else node[place]
        elif typed.deletes:
            is_argument = (is_open or path[0] in OPTION_GROUPS) and last not in _ENGINE_KEYS.get(path[0], {})
            node[place] = None
            if is_argument or isinstance(node, list):
                del node[place]
        elif isinstance(node, list):
            node[place] = typed.value
        else:
            _update(node, {place: typed.value})


def _unknown_key(typed: Typed, values: Mapping[str, Any], choices: Mapping[str, str | None]) -> str:
    group, *_, last = [*typed.key.split(".")[:1], *typed.key.split(".")]
    keys = [key for key, _ in flatten(values) if not key.endswith("_target_")] + list(choices)
    if group in OPTION_GROUPS:
        own = [key for key in keys if key.startswith(f"{group}.")]
        hint = suggest(last, [key.partition(".")[2] for key in own]).replace("mean ", f"mean {group}.")
        return (
            f"Unknown key {typed.key} for {group}={choices.get(group)}.{hint} Its keys are "
            f"{', '.join(key.partition('.')[2] for key in own)}. Write +{typed.line} to pass its target a new argument."
        )
    same_name = [key for key in keys if key.endswith(f".{last}")]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(typed.key, keys)
    return f"Unknown key {typed.key}.{hint or ' --help lists the keys.'}"


def _choose(
    node: dict[str, Any], section: str, keys: tuple[str, ...], history: list[tuple[str, Any]], strict: bool
) -> None:
    """Keeps the alternative that the highest layer set, and clears the others."""
    unset: dict[str, Any] = {key: True if key == "warmup_from_zero" else None for key in keys}
    chosen: dict[str, Any] = {}
    hidden: set[str] = set()
    for name, layer in reversed(history):
        stated = {k: v for k, v in _section(layer, section).items() if k in keys and k not in hidden}
        chosen = {k: v for k, v in stated.items() if v is not unset[k] and (k, v) != ("lr", 0)}
        if len(chosen) > 1 and strict:
            both = " and ".join(f"{section}.{key}={value}" for key, value in chosen.items())
            raise UsageError(f"{both} are alternatives, and both are set by {name}. Keep one.")
        if chosen:
            break
        hidden |= set(stated)
    node.update({key: chosen.get(key, unset[key]) for key in keys if key in node})

"""Merges the layers: group options, recipe, experiment and the user's own files, command line. All is plain data."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.config.schema import Config
from trainer.errors import UsageError, suggest

# Groups whose keys are the arguments of the chosen option.
OPTION_GROUPS = ("optimizer", "scheduler", "model", "data", "task", "tracker")
LAYER_GROUPS = ("recipe", "experiment")
GROUPS = (*OPTION_GROUPS, "hardware", *LAYER_GROUPS)
# The user names what is below these keys, so nothing there needs a `+`.
OPEN_KEYS: tuple[str, ...] = ("eval.metrics.", "hooks.", "phases.", "tracker.", "data.test.", "data.val_sets.")
OPEN_KEYS += (
    "data.sources.",
    "data.mix_images.",
    "data.sample_weights.",
    "data.pack.",
    "ramps.",
    "lr_scaling.base.",
    "task.z_loss.",
    "optimizer.scaling_rule.",
)
# What the engine reads from an option, whether its file has these keys or not.
_ENGINE_KEYS: dict[str, dict[str, Any]] = {
    "optimizer": {"lr": None, "blr": None, "weight_decay": None},
    "scheduler": {"interval": "step"},
    "data": {"collate": None},
}
BESIDE_GIVEN_DATA = ("collate", "test", "val_sets", "mix_images", "sample_weights", "pack")
LENGTHS = ("max_steps", "max_epochs", "max_tokens")
WARMUP_LENGTHS = ("warmup_steps", "warmup_epochs", "warmup_ratio")
_ALTERNATIVES = (
    ("optimizer", ("lr", "blr")),
    ("train", LENGTHS),
    ("scheduler", WARMUP_LENGTHS),
    ("scheduler", ("start_lr", "warmup_from_zero")),
    ("scheduler", ("decay_end_steps", "decay_end_epoch", "decay_end_offset")),
    ("scheduler", ("final_lr", "final_lr_ratio")),
)


@dataclass(frozen=True)
class Typed:
    """A value that was typed on the command line, where `adds` is a leading + and `deletes` a leading ~."""

    key: str
    value: Any
    line: str
    adds: bool = False
    deletes: bool = False


@dataclass(frozen=True)
class Layer:
    """The values of one file that goes over the options, such as a recipe or an experiment."""

    name: str
    values: dict[str, Any]
    owners: dict[str, str | None]  # by group, the option that the values were written for


@dataclass(frozen=True)
class Request:
    """All that a command asks for, before the layers are merged."""

    base: dict[str, Any]  # the defaults, the chosen options, and the user's own keys
    layers: list[Layer]
    typed: list[Typed]
    choices: dict[str, str | None]  # each group's option
    picked: set[str]  # the groups that were chosen on the command line
    lines: list[str]  # the overrides, but for Hydra's own
    picked_values: dict[str, dict[str, Any]] = field(default_factory=dict)  # what each picked option's files state
    stated_in_base: set[str] = field(default_factory=set)  # the keys of `base` that a file of the user's states
    notes: list[str] = field(default_factory=list)
    unlike_cfg: dict[str, Any] = field(default_factory=dict)  # the values that a script's cfg has otherwise
    cache: dict[str, Any] = field(default_factory=dict)  # what resolvers such as ${now:...} have answered already

    @property
    def resume(self) -> str | None:
        """The value of that key, which is needed before the config can be put together."""
        values = [self.base.get("resume")]
        values += [layer.values["resume"] for layer in self.layers if "resume" in layer.values]
        values += [typed.value for typed in self.typed if typed.key == "resume"]
        return None if values[-1] is None else str(values[-1])


@dataclass
class Merged:
    """The merged values with their interpolations left in, and notes for the plan."""

    values: dict[str, Any]
    notes: list[str]
    cache: dict[str, Any]
    stated: set[str]  # the keys whose values are the user's choice, and no default for training from scratch


def last_lines(lines: Iterable[str]) -> dict[str, str]:
    """By key, the override that counts."""
    return {line.partition("=")[0].lstrip("+~"): line for line in lines}


def merge(request: Request, strict: bool = True, keep_batch: bool = False) -> Merged:
    """Puts each layer over the one before. Unless `strict`, mistakes are passed over.

    A micro-batch size replaces the default effective batch: not one that a file states, nor any with `keep_batch`.
    """
    values, notes = copy.deepcopy(request.base), list(request.notes)
    for group in _ENGINE_KEYS:
        _add_engine_keys(values.setdefault(group, {}), group)
    history = [("the chosen options", copy.deepcopy(values))]
    stated = set(request.stated_in_base)
    keep_batch = keep_batch or "train.effective_batch_size" in stated
    for layer in request.layers:
        own = _own_values(layer, request.choices, notes)
        is_from_scratch, keys = own.pop("from_scratch", False), {key for key, _ in flatten(own)}
        stated = stated - keys if is_from_scratch else stated | keys
        _apply_rules(values, own, keep_batch)
        _update(values, own)
        keep_batch = keep_batch or "train.effective_batch_size" in keys
        history.append((layer.name, own))

    top = combine(nested(typed.key, None if typed.deletes else typed.value) for typed in request.typed)
    _apply_rules(values, top, keep_batch)
    for typed in request.typed:
        try:
            _set(values, typed, request.choices)
        except UsageError:
            if strict:
                raise
    history.append(("the command line", top))

    for prefix in ("", *(f"phases.{name}." for name in _section(values, "phases"))):
        for group in ("optimizer", "scheduler"):
            _add_engine_keys(_section(values, prefix + group), group)
        for section, alternatives in _ALTERNATIVES:
            _choose(_section(values, prefix + section), prefix + section, alternatives, history, strict)
    values["choices"] = dict(request.choices)
    return Merged(values, notes, request.cache, stated | {key for key, _ in flatten(top)})


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key. Lists and empty dictionaries count as values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its dotted key, in which a list's items have numbers."""
    if not isinstance(value, Mapping | list | tuple):
        yield key.removeprefix("."), value
        return
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from leaves(item, f"{key}.{name}")


def nested(key: str, value: Any) -> Any:
    """`value` inside a dictionary for each part of the dotted `key`."""
    for part in reversed(key.split(".") if key else []):
        value = {part: value}
    return value


def combine(trees: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """A new dictionary, merged as OmegaConf merges: the later value wins, unless it is ???."""
    result: dict[str, Any] = {}
    for tree in trees:
        for key, value in tree.items():
            if isinstance(value, Mapping):
                result[key] = combine([result[key], value] if isinstance(result.get(key), dict) else [value])
            elif value != "???" or key not in result:
                result[key] = copy.deepcopy(value)
    return result


def _section(values: Any, key: str) -> dict[str, Any]:
    """The dictionary at a dotted key, or an empty one."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def _add_engine_keys(node: Any, group: str) -> None:
    if isinstance(node, dict):
        node |= {key: value for key, value in _ENGINE_KEYS[group].items() if key not in node}


def _own_values(layer: Layer, choices: Mapping[str, str | None], notes: list[str]) -> dict[str, Any]:
    """The layer's values, less those that were written for an option that is not the chosen one."""
    own = copy.deepcopy(layer.values)
    if unknown := set(_section(own, "per_option")) - set(OPTION_GROUPS):
        raise UsageError(f"{layer.name}: per_option.{min(unknown)} must be one of {', '.join(OPTION_GROUPS)}.")
    for group in OPTION_GROUPS:
        owner, chosen = layer.owners.get(group), choices[group]
        if not isinstance(own.get(group) or {}, dict):
            raise UsageError(f"{layer.name} sets {group}: {own[group]}. An option is picked in the defaults list.")
        written = own.pop(group, None) or {}
        kept = _section(own, f"per_option.{group}").get(str(chosen)) or {}
        if owner == chosen:
            _update(kept, written)
        elif (group, chosen) == ("data", "given"):
            kept |= {key: written[key] for key in BESIDE_GIVEN_DATA if key in written}
        if dropped := [str(key) for key in written if key not in kept]:
            notes.append(
                f"{layer.name}: dropped {group}.{', '.join(dropped)}: written for {group}={owner}, not {chosen}"
            )
        own |= {group: kept} if kept else {}
    own.pop("per_option", None)
    # An empty section, such as one whose keys are all commented out, changes nothing.
    return {
        key: value for key, value in own.items() if value is not None or key in ("resume", "hooks", "phases", "ramps")
    }


def _apply_rules(below: dict[str, Any], layer: Mapping[str, Any], keep_batch: bool) -> None:
    """Clears what the keys of `layer` make obsolete in the layers `below` it."""
    if "metric" in _section(layer, "eval"):
        _section(below, "eval")["mode"] = None
    train = _section(below, "train")
    given = {key for key, value in _section(layer, "train").items() if value is not None}
    keep_batch = keep_batch or _section(layer, "train").get("batch_size") == "auto"
    if "effective_batch_size" in _section(layer, "train").keys() - given or train.get("effective_batch_size") is None:
        keep_batch = False  # there is none to keep
    if "effective_batch_size" in given or (keep_batch and given & {"batch_size", "grad_accum"}):
        train["batch_size" if "grad_accum" in given else "grad_accum"] = None
    elif given & {"batch_size", "grad_accum"}:
        effective, passes = train.get("effective_batch_size"), train.get("grad_accum") or 1
        if train.get("batch_size") is None and isinstance(effective, int) and isinstance(passes, int):
            train["batch_size"] = -(-effective // passes)
        train["effective_batch_size"] = None


def _update(values: dict[str, Any], layer: Mapping[str, Any]) -> None:
    """Merges `layer` into `values`. A node with another `_target_` inherits no argument, unless it is an option."""
    for key, value in layer.items():
        old = values.get(key)
        if not (isinstance(value, Mapping) and isinstance(old, dict)):
            values[key] = copy.deepcopy(value)
        elif "_target_" not in old or value.get("_target_", old["_target_"]) == old["_target_"]:
            _update(old, value)
        else:
            values[key] = {**(old if key in OPTION_GROUPS else {}), **copy.deepcopy(dict(value))}


def _set(values: dict[str, Any], typed: Typed, choices: Mapping[str, str | None]) -> None:
    *parents, last = path = typed.key.split(".")
    is_open = f"{typed.key}.".startswith(OPEN_KEYS)
    adds = typed.adds or (is_open and not typed.deletes)
    node: Any = values
    for depth, part in enumerate(path):
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            slot: Any = int(part)
        elif isinstance(node, dict) and (part in node or adds or not node or "rules" in parents):
            slot = part
        else:
            raise UsageError(_unknown_key(typed, values, choices))
        if depth < len(parents):
            if isinstance(node, dict) and node.get(slot) is None and (adds or last == "_target_"):
                node[slot] = {}
            node = node.get(slot) if isinstance(node, dict) else node[slot]
    if not typed.deletes:
        if isinstance(node, list):
            node[slot] = typed.value
        else:
            _update(node, {slot: typed.value})
        return
    old = node[slot] if isinstance(node, list) else node.get(slot)
    if typed.value is not None and typed.value != old:
        raise UsageError(f"{typed.line} removes that value only, and {typed.key} is {old}. Write ~{typed.key}.")
    node[slot] = None  # a key of the schema stays, and is unset
    is_argument = is_open or path[0] in OPTION_GROUPS or path[0] not in Config.model_fields
    if isinstance(node, list) or (is_argument and last not in _ENGINE_KEYS.get(path[0], {})):
        del node[slot]


def _unknown_key(typed: Typed, values: Mapping[str, Any], choices: Mapping[str, str | None]) -> str:
    group, last = typed.key.partition(".")[0], typed.key.rpartition(".")[2]
    keys = [key for key, _ in flatten(values) if not key.endswith("_target_")] + list(choices)
    if group in OPTION_GROUPS:
        own = [key.partition(".")[2] for key in keys if key.startswith(f"{group}.")]
        hint = suggest(last, own).replace("mean ", f"mean {group}.")
        return (
            f"Unknown key {typed.key} for {group}={choices.get(group)}.{hint} Its keys are "
            f"{', '.join(own)}. Write +{typed.line} to pass its target a new argument."
        )
    same_name = [key for key in keys if key.endswith(f".{last}") and ".default_lr." not in key]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else suggest(typed.key, keys)
    return f"Unknown key {typed.key}.{hint or ' --help lists the keys, and + adds one of your own.'}"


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

"""Brings what earlier versions stored into today's form, as it is opened. No other file knows an older format.

Format 1 has only ever gained keys, so a file's age shows in the keys that it lacks.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

# The keys that the config has gained, each with the value that gives what a run did without it.
_ADDED_KEYS: dict[str, Any] = {
    "profile": False,
    "hooks": {},
    "phases": {},
    "tracker": None,
    "choices": {"tracker": None},
    "eval": {"metrics": {}, "patience": None, "predictions": False},
    "hardware": {
        "timeout": 7200.0,
        "shard_size": None,
        "shard_modules": None,
        "recompute": False,
        "trust_optimizer": False,
    },
}
# The same for the arguments of shipped options, by `_target_`.
_ADDED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "trainer.models.gpt.GPT": {"token_shift": 0, "attention_every": 1, "activation": "gelu"},
    "trainer.optim.GMuon": {"cautious_decay": False},
}


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config. An argument that is null by default needs no entry: null and absent mean the same."""
    values = _filled(stored, _ADDED_KEYS)
    for group in ("model", "data", "optimizer"):
        if isinstance(node := values.get(group), dict):
            values[group] = _filled(node, _ADDED_ARGUMENTS.get(str(node.get("_target_")), {}))
    return values


def checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's dict, which is changed in place."""
    state["config"] = config(state["config"])
    if "inference" not in state:
        # The config names the tokenizer, but the table of `chars` was never saved.
        data = state["config"]["data"]
        target = str(data.get("_target_"))
        named = {"tokenizer": "bytes" if target.endswith(".python_source") else None} | data
        keys = ("tokenizer", "block_size", "image_size") if target.startswith("trainer.") else ()
        state["inference"] = {key: named[key] for key in keys if named.get(key)}
    if "window" not in state:
        # The sums since the last line of metrics had one count, and the loss was summed over the ranks already.
        progress, step = state["progress"], state["step"]
        count, loss_sum, ranks = progress.pop("count"), progress.pop("loss_sum"), progress.pop("metrics")
        sums = {name: sum(rank.get(name, 0.0) for rank in ranks) for own in ranks for name in own} | {"loss": loss_sum}
        state["window"] = [{f"train/{name}": (total, count) for name, total in sums.items() if count}]
        state["tally"] = {"updates": step, **{key: progress.pop(key) for key in ("skipped", "skipped_in_a_row")}}
        state |= {"phases": {}, "hooks": {"names": [], "done": {}, "ranks": [{}]}}
    return state


def summary(stored: Mapping[str, Any], run_config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's summary. Of the objects given to `trainer.fit`, release 0.1 recorded only the class and a size."""
    count = stored.get("parameters")
    sizes = {
        "model": f"{count:,} parameters" if isinstance(count, int) else None,
        "data": stored.get("data_fingerprint"),
    }
    given = {}
    for part, size in sizes.items():
        if isinstance(node := run_config.get(part), Mapping) and node.get("given"):
            given[part] = f"{node['given']}, {size}" if size else node["given"]
    if "given" in stored or not given:
        return dict(stored)
    return {**stored, "given": given, "model_is_known_by_size": "model" in given}


def param_groups(groups: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`groups` with their parameters sorted as in an optimizer's saved `param_groups`, so that its state loads.

    That is `groups` itself, unless an earlier version sorted them in another way. It has to wait for the model.
    """
    params = {name: p for group in groups for name, p in zip(group["param_names"], group["params"], strict=True)}
    names = [group.get("param_names", []) for group in saved]
    if names == [group["param_names"] for group in groups] or set(params) != set().union(*names):
        return groups
    fresh = {group["name"]: group for group in groups}
    return [
        (fresh.get(old["name"]) or {**old, "lr": old.get("initial_lr", old["lr"])})
        | {key: old[key] for key in ("param_names", "layouts") if key in old}
        | {"params": [params[name] for name in old["param_names"]]}
        for old in saved
    ]


def _filled(stored: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(stored)
    for key, default in added.items():
        if key not in values:
            values[key] = copy.deepcopy(default)
        elif isinstance(default, Mapping) and isinstance(values[key], Mapping):
            values[key] = _filled(values[key], default)
    return values

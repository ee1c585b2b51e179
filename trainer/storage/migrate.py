"""Brings what earlier versions stored into today's form, as it is opened. No other file knows an older format.

Format 1 has only ever gained keys, so a file's age shows in the keys that it lacks.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

# The keys that the config has gained, each with the value that gives what a run did without it.
_ADDED_KEYS: dict[str, Any] = {
    "profile": False,
    "from_env": {},
    "wandb": {"upload_samples": False},
    "hooks": {},
    "phases": {},
    "ramps": {},
    "train": {
        "max_tokens": None,
        "skip_spikes": None,
        "max_samples": None,
        "debug": None,
        "rollout": {"samples": None, "batch_size": None, "updates": 1},
    },
    "checkpoint": {"keep_every": None, "mirror": None, "exact_stream": True},
    "lr_scaling": {"base": None, "length_exponent": 0.3},
    "tracker": None,
    "choices": {"tracker": None},
    "eval": {"metrics": {}, "patience": None, "predictions": False, "at_start": False, "max_overlap": 0.05},
    "hardware": {
        "cuda_graph": False,
        "float8": False,
        "timeout": 7200.0,
        "shard_size": None,
        "shard_modules": None,
        "recompute": False,
        "trust_optimizer": False,
        "planned_gpu": "H100",
        "planned_mfu": 0.4,
    },
}
# The same for the arguments of shipped options, by `_target_`.
_ADDED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "trainer.models.gpt.GPT": {"token_shift": 0, "attention_every": 1, "activation": "gelu", "n_kv_head": None},
    "trainer.models.hf.hf_causal_lm": dict.fromkeys(("revision", "dtype", "attn_implementation")),
    "trainer.optim.GMuon": {"cautious_decay": False},
    "schedulefree.AdamWScheduleFree": {"scaling_rule": {"batch": "sqrt", "hidden": 1.0, "head": 1.0, "eps": True}},
    "pytorch_optimizer.SOAP": {"scaling_rule": {"batch": "sqrt", "hidden": None, "head": 1.0, "eps": False}},
}
# And for data, whose nodes may be nested. There an absent argument means today's default, in all but an old config.
_OLD_TEXT = {"all_files": True, "test_path": None}
_OLD_CHAT = _OLD_TEXT | {"split_seed": None, "max_left_out": 1.0, "chat_template": None, "_asks_trl": False}
_OLD_DATA: dict[str, dict[str, Any]] = {
    "trainer.data.text.text": _OLD_TEXT | {"val_path": None, "mask_documents": False},
    "trainer.data.text.chat.chat": _OLD_CHAT,
    "trainer.data.hf.dataset.hf_dataset": _OLD_CHAT | {"_reads_csv_as_typed": False},
    "trainer.data.image_sets.fashion_mnist": {"val_fraction": None, "test_path": None},
    "trainer.data.image_sets.cifar10": {"val_fraction": None, "test_path": None},
    "trainer.data.image_folder.image_folder": {"test_path": None},
    "trainer.data.tokens.tokens": {"test_path": None, "val_path": None, "mask_documents": False, "end_token": None},
    "trainer.data.text.python_source": {"test_path": None},
    "trainer.data.mixture.mixture": {"test_path": None},
}
_DRAW_A_SPLIT = (
    "trainer.data.text.chat.chat",
    "trainer.data.hf.dataset.hf_dataset",
    "trainer.data.image_folder.image_folder",
    "trainer.data.tokens.tokens",
)
_MAY_HAVE_CHAT_ROWS = (
    "trainer.data.text.chat.chat",
    "trainer.data.hf.dataset.hf_dataset",
    "trainer.data.mixture.mixture",
)


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config. An argument that is null by default needs no entry: null and absent mean the same."""
    values = _filled(stored, _ADDED_KEYS)
    if not isinstance(stored.get("eval"), Mapping) or "at_start" not in stored["eval"]:
        values |= {"data": _old_data(values["data"], "data", values["data"])} if "data" in values else {}
    if isinstance(stored.get("eval"), Mapping) and "max_overlap" not in stored["eval"] and "data" in values:
        values["data"] = with_old_split(values["data"])
    if isinstance(values["train"], Mapping) and isinstance(model := values.get("model"), Mapping):
        values["train"] = _filled(values["train"], {"weights_dtype": _dtype(model.get("_target_"), model.get("dtype"))})
    data, hardware = values.get("data"), stored.get("hardware")
    if isinstance(hardware, Mapping):
        values["hardware"] = _filled(values["hardware"], {"collective_timeout": values["hardware"]["timeout"]})
    is_before_packing = isinstance(hardware, Mapping) and "cuda_graph" not in hardware
    if is_before_packing and isinstance(data, Mapping) and data.get("_target_") in _MAY_HAVE_CHAT_ROWS:
        values["data"] = _filled(data, {"pack": False})
    if isinstance(groups := values.get("param_groups"), Mapping) and isinstance(groups.get("rules"), list):
        rules = [_filled(rule, {"start_step": 0}) if isinstance(rule, Mapping) else rule for rule in groups["rules"]]
        values["param_groups"] = {**groups, "rules": rules}
    if isinstance(phases := values["phases"], Mapping):
        values["phases"] = {name: _with_arguments(phase) for name, phase in phases.items()}
    return _with_arguments(values)


def _dtype(model_target: Any, model_dtype: Any) -> str:
    """Weights were trained in the dtype that they came in, which for our models is fp32 unless they say otherwise."""
    return "fp32" if str(model_target).startswith("trainer.") and model_dtype in (None, "None") else "given"


def _with_arguments(section: Any) -> Any:
    """Of its model and its optimizer."""
    for group in ("model", "optimizer") if isinstance(section, Mapping) else ():
        if isinstance(node := section.get(group), dict):
            section = {**section, group: _filled(node, _ADDED_ARGUMENTS.get(str(node.get("_target_")), {}))}
    return section


def is_whole_config(stored: Any) -> bool:
    """Whether a config.yaml has the last of our keys, and so was not cut short."""
    if not (isinstance(stored, Mapping) and "choices" in stored and isinstance(stored.get("wandb"), Mapping)):
        return False
    last = stored.get("profile") if "timeout" in stored.get("hardware", ()) else stored["wandb"].get("upload_best")
    return isinstance(last, bool)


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
    if "fingerprints" not in state:
        # A part was saved whole or not at all, and a run was known by one version of its code.
        state |= {"fingerprints": {}, "eval_group_size": None, "left_out": [], "frozen_parts": {}, "drawn": {}}
        for phase in (state, *state["phases"].values()):
            phase["spikes"] = []
        if state["hooks"] is None:
            state |= {"hooks": {"names": [], "done": {}, "ranks": [{}]}, "left_out": ["hooks"]}
            state["unsaved"].remove("hooks")
    state.setdefault("trained_on", [])
    state.setdefault("rollout", None)
    state |= {part: uncompiled_names(state[part]) for part in ("model", "task", "ema", "task_ema") if part in state}
    for group in (g for phase in (state, *state["phases"].values()) for g in phase["optimizer"]["param_groups"]):
        if "param_names" in group:
            group["param_names"] = [name.replace("_orig_mod.", "") for name in group["param_names"]]
    return state


def uncompiled_names(weights: Any) -> Any:
    """A `state_dict` without the prefix that torch.compile's wrapper gave to the names of a part."""
    if not any("_orig_mod." in name for name in weights or ()):
        return weights
    return {name.replace("_orig_mod.", ""): value for name, value in weights.items()}


def stretches(stored_summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The code of a run whose checkpoint does not say, as far as its summary does."""
    code = {key: stored_summary[key] for key in ("git_commit", "versions") if key in stored_summary}
    return stored_summary.get("stretches") or ([{"from_step": 0, **code}] if code else [])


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


def compared_config(stored: Mapping[str, str]) -> dict[str, str]:
    """A candidate's keys as a comparison has recorded them, with today's defaults where they give the same runs."""
    is_old, is_alone = "ramps" not in stored, stored.get("hardware.processes") == "1"
    now_auto = {"hardware.compile": "False", "hardware.workers": "0"}
    now_auto |= {"hardware.sync_batchnorm": "False"} if is_old and is_alone else {}
    typed = stored.get("the command", "")
    stored = {key: value.replace("${data.image_size}", "${...image_size}") for key, value in stored.items()}
    return {key: value for key, value in stored.items() if now_auto.get(key) != value or key in typed}


def compared_defaults(stored: Mapping[str, str]) -> list[str]:
    """Overrides by which a stored comparison keeps the defaults that it began with: `blr`s, its split and its dtype."""
    kept = {key: value for key, value in stored.items() if key.endswith("optimizer.blr") and value != "None"}
    for key, target in stored.items():
        own = key.removesuffix("_target_") + "_old_split"
        if target in _DRAW_A_SPLIT and (own in stored or "eval.max_overlap" not in stored):
            kept[f"++{own}"] = "true"
    if stored.get("train.weights_dtype", _dtype(stored.get("model._target_"), stored.get("model.dtype"))) == "given":
        kept["train.weights_dtype"] = "given"
    return [f"{key}={value}" for key, value in kept.items() if f"{key}=" not in stored.get("the command", "")]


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


def with_old_split(node: Any, parent: Any = None) -> Any:
    """The data, split as it was before splits went by content. With a `parent` run's data, only if that was too."""
    if not isinstance(node, Mapping) or (parent is not None and "_old_split" not in repr(parent)):
        return node
    values = {name: with_old_split(inner) for name, inner in node.items()}
    return {"_old_split": True} | values if node.get("_target_") in _DRAW_A_SPLIT else values


def _old_data(node: Any, key: str, option: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    values = {name: _old_data(inner, f"{key}.{name}", option) for name, inner in node.items()}
    if (added := _OLD_DATA.get(str(node.get("_target_")))) is None:
        return values
    # As an extra set, an option stood for its held-out part. A test set is scored anew, so it is mended if it can be.
    is_validation = key.startswith("data.val_sets.") or key.endswith(".val")
    is_training_data = key == "data.test" and node.get("path") == option.get("path")
    takes_like = not node["_target_"].endswith(("python_source", "mixture"))
    return _filled(values, added | ({"like": None} if takes_like and (is_validation or is_training_data) else {}))


def _filled(stored: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(stored)
    for key, default in added.items():
        if key not in values:
            values[key] = copy.deepcopy(default)
        elif isinstance(default, Mapping) and isinstance(values[key], Mapping):
            values[key] = _filled(values[key], default)
    return values

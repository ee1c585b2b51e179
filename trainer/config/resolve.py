"""From a request to one checked config."""

import difflib
import glob
import os
import re
import sys
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.base_run import resolved_base
from trainer.config.direction import direction, unknown_direction
from trainer.config.environment import taken_from_environment
from trainer.config.layers import Merged, Request, Typed, flatten, merge
from trainer.config.lora_base import with_base
from trainer.config.schema import Config, switched_on, validate
from trainer.errors import UsageError
from trainer.files import is_url

_DEBUG_SAMPLES = 64


def resolve(request: Request) -> tuple[Config, list[str]]:
    """The config of a new run, and notes for its plan."""
    merged = merge(request)
    merged.notes += _judge_own_keys(merged.values)
    return finish(merged, request.typed)


def finish(merged: Merged, typed: list[Typed]) -> tuple[Config, list[str]]:
    """Resolves the interpolations of the merged layers, and checks the result.

    Paths are relative to the working directory, and the user's code is imported from there.
    """
    if os.fspath(Path.cwd()) not in sys.path:
        sys.path.append(os.fspath(Path.cwd()))
    values = _portable(_interpolated(merged), "")
    if isinstance(values["lr_scaling"], dict):
        values["lr_scaling"]["base"] = resolved_base(
            merged.values, values, lambda other: _portable(_interpolated(replace(merged, values=other)), "")
        )
    values = with_base(values, (isinstance(values["model"], dict) and values["model"].get("name")) or None)
    if isinstance(data := values["data"], dict):
        try:
            data["val_sets"] = switched_on(data.get("val_sets"))
        except ValueError as error:
            raise UsageError(f"data.val_sets {error}.") from None
        values["data"] = {
            key: value for key, value in data.items() if value or key not in ("test", "val_sets", "sample_weights")
        }
    values["from_env"] = taken_from_environment(merged.values, values)
    needs_mode = isinstance(values["eval"], dict) and values["eval"].get("mode") is None
    if needs_mode:
        values["eval"]["mode"] = "min"
    config = validate(values)
    _check_together(config, {t.key for t in typed if t.value is not None})
    if needs_mode:
        if (mode := direction(config.eval.metric, config.eval.metrics)) is None:
            raise unknown_direction(config.eval.metric)
        config = config.with_values({"eval.mode": mode})
    return _with_stated_scaling(_for_debugging(config), merged.stated), merged.notes


def _for_debugging(config: Config) -> Config:
    """`train.debug=fast` keeps the run's length, so that all that depends on it is checked. The loop ends it early."""
    if config.train.debug != "fast":  # overfitting makes the validation worse, which must not end it
        return config.with_values({"eval.patience": None}) if config.train.debug else config
    values = {"wandb.mode": "disabled", "checkpoint.mirror": None, "log.every": 1}
    values |= {"eval.max_samples": min(config.eval.max_samples or _DEBUG_SAMPLES, _DEBUG_SAMPLES)}
    values |= {
        "log.sample_tokens": min(config.log.sample_tokens, 8),
        "hardware.compile": config.hardware.compile is True,
    }
    return config.with_values(values)


def _with_stated_scaling(config: Config, stated: set[str]) -> Config:
    """A rule or a reference batch that the user has chosen goes for the default learning rates too."""
    names = {"rule": "rule", "reference_batch_size": "batch_size"}
    optimizers = {"optimizer": config.optimizer} | {
        f"phases.{n}.optimizer": p.optimizer for n, p in config.phases.items()
    }
    values = {
        f"{key}.default_lr.{theirs}": getattr(config.lr_scaling, ours)
        for key, optimizer in optimizers.items()
        for ours, theirs in names.items()
        if optimizer.uses_default_lr and f"lr_scaling.{ours}" in stated
    }
    return config.with_values(values) if values else config


def _interpolated(merged: Merged) -> Any:
    for group, option in merged.values["choices"].items():
        if option == "???":
            raise UsageError(f"A run needs a {group}. Pick one with {group}=NAME.")
    if not re.search(r"\$\{|\?\?\?", repr(merged.values)):  # OmegaConf is slow, and has nothing to do
        return merged.values
    try:
        config = OmegaConf.create(merged.values, flags={"allow_objects": True})
        OmegaConf.get_cache(config).update(merged.cache)
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True, enum_to_str=True)
    except RecursionError:
        raise UsageError("Sections contain each other through interpolations. Correct one of them.") from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}. Set or correct it.") from None


def _portable(value: Any, key: str) -> Any:
    """`value` as plain data that can be saved, and resumed from another directory."""
    if isinstance(value, dict):
        node = {name: _portable(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        is_shipped_data = f"{key}.".startswith("data.") and str(node.get("_target_")).startswith("trainer.")
        paths = ("path", "val_path", "test_path") if is_shipped_data else ("init_from",) if key == "train" else ()
        may_be_a_name = str(node.get("_target_")).endswith(".hf_dataset")  # of a data set on the Hub
        given = {name: _absolute(node[name]) for name in paths if node.get(name) is not None}
        if key == "checkpoint" and isinstance(mirror := node.get("mirror"), str) and mirror and not is_url(mirror):
            given["mirror"] = f"file://{_absolute(mirror)}"
        if key == "train" and is_url(node.get("init_from")):
            del given["init_from"]
        if is_shipped_data and Path(str(node.get("chat_template"))).expanduser().exists():  # else it is a name
            given["chat_template"] = _absolute(node["chat_template"])
        return node | {name: path for name, path in given.items() if not may_be_a_name or glob.glob(str(path))}  # noqa: PTH207
    if isinstance(value, list | tuple):
        return [_portable(item, f"{key}.{index}") for index, item in enumerate(value)]
    if not isinstance(value, str | bytes | int | float | PurePath | None):
        raise UsageError(f"{key} is a {type(value).__name__}, which cannot be saved. Build it with a _target_.")
    return str(value) if isinstance(value, PurePath) else value


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    return os.path.abspath(os.path.expanduser(str(path)))  # noqa: PTH100, PTH111  (symlinks stay as typed)


def _judge_own_keys(values: dict[str, Any]) -> list[str]:
    """Refuses a key of the user's own that is a slip for one of ours, and returns notes on those that may be.

    A key that an interpolation uses, or that is a group, is always meant.
    """
    leaves, notes = dict(flatten(values)), []
    texts = " ".join(map(str, leaves.values()))
    for key in (str(key) for key in values if key not in Config.model_fields):
        if key in values["choices"] or any(f"{{{key}{end}" in texts for end in ".}["):
            continue
        theirs = values.get(key)
        for name in difflib.get_close_matches(key, Config.model_fields, n=1, cutoff=0.8):
            ours = values.get(name)
            are_sections = isinstance(theirs, dict) and isinstance(ours or {}, dict)
            if (not ours or theirs.keys() & ours.keys()) if are_sections else type(theirs) is type(ours):  # type: ignore[union-attr]
                raise UsageError(f"Unknown key {key}. Did you mean {name}? A key of your own needs another name.")
        ours_too = [
            leaf for leaf in leaves if leaf.partition(".")[0] in Config.model_fields and leaf.endswith(f".{key}")
        ]
        if ours_too and key not in ("name", "path"):
            notes.append(f"{key} is a key of your own, which nothing in the config uses. Did you mean {ours_too[0]}?")
    return notes


def _check_together(config: Config, typed: set[str]) -> None:
    train, optimizer = config.train, config.optimizer
    if optimizer.uses_default_lr and not optimizer.default_lr:
        raise UsageError("The optimizer has no learning rate. Set optimizer.lr or optimizer.blr above 0.")
    for name, phase in config.phases.items():
        if name == "main":
            raise UsageError("phases.main: main is the phase of `optimizer` and `scheduler`. Choose another name.")
        if phase.optimizer.uses_default_lr and not phase.optimizer.default_lr:
            raise UsageError(f"The phase {name} has no learning rate. Set phases.{name}.optimizer.lr or blr above 0.")
    for index, rule in enumerate(config.param_groups.rules):
        if rule.frozen and rule.start_step:
            raise UsageError(f"param_groups.rules[{index}] is frozen for good, and has a start_step. Remove one.")
    if train.rollout.samples is None and (train.rollout.batch_size or train.rollout.updates > 1):
        raise UsageError("train.rollout has no effect without train.rollout.samples. Set that too.")
    if train.rollout.samples and train.max_tokens:
        raise UsageError("train.max_tokens cannot know the tokens that rollouts will make. Set train.max_steps.")
    if not (train.max_steps or train.max_epochs or train.max_tokens):
        raise UsageError("The run has no length. Set train.max_steps, max_epochs or max_tokens.")
    if train.effective_batch_size is None and train.batch_size is None:
        raise UsageError("The run has no batch size. Set train.effective_batch_size.")
    if train.batch_size == "auto":
        if train.effective_batch_size is None or train.grad_accum:
            raise UsageError("train.batch_size=auto divides train.effective_batch_size. Set that, and no grad_accum.")
        if config.hardware.sync_batchnorm is True:
            raise UsageError("hardware.sync_batchnorm needs a fixed micro-batch. Give train.batch_size a number.")
    if optimizer.lr and (keys := sorted(typed & {"lr_scaling.rule", "lr_scaling.reference_batch_size"})):
        raise UsageError(
            f"{keys[0]} has no effect: optimizer.lr={optimizer.lr:g} is used as given. "
            "Set optimizer.blr instead, to have the learning rate scaled."
        )
    if "lr_scaling.length_exponent" in typed and not ((base := config.lr_scaling.base) and base.train.names_a_length):
        raise UsageError("lr_scaling.length_exponent has no effect without a length in lr_scaling.base.train. Add one.")
    if "hardware.loss_scale" in typed and config.hardware.precision != "fp16":
        raise UsageError(
            f"hardware.loss_scale has no effect with hardware.precision={config.hardware.precision}. "
            "Add hardware.precision=fp16, or leave it out."
        )
    if config.eval.only and train.init_from is None and config.resume is None and config.choices["model"] != "given":
        raise UsageError("eval.only=true needs weights. Add train.init_from=PATH or resume=PATH.")

"""From a request, and perhaps a saved run's config, to one checked config."""

import copy
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.layers import WARMUP_LENGTHS, Merged, Request, Typed, flatten, merge
from trainer.config.schema import Config, validate
from trainer.errors import UsageError

# They describe one invocation, so a resumed run does not inherit them.
_ONE_OFF = {"resume": None, "dry_run": False, "train.time_limit": None, "eval.only": False}
_LOWER_IS_BETTER = {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "bpb", "wer"}
_HIGHER_IS_BETTER = {
    "accuracy",
    "acc",
    "auc",
    "f1",
    "iou",
    "dice",
    "r2",
    "map",
    "bleu",
    "psnr",
    "recall",
    "reward",
}


def resolve(request: Request) -> tuple[Config, list[str]]:
    """The config of a new run, and notes for its plan."""
    return _finish(merge(request), request.typed)


def resolve_saved(
    request: Request,
    saved: Mapping[str, Any],
    saved_lines: list[str],
    recompose: Callable[[list[str]], Request],
) -> tuple[Config, list[str]]:
    """A saved config with the typed overrides over it. `changes.check` judges the result."""
    base = _escape(copy.deepcopy(dict(saved)))
    for key, value in _ONE_OFF.items():
        section, _, last = key.rpartition(".")
        (base[section] if section else base)[last] = value
    choices = base.pop("choices")
    changed = sorted(group for group in request.picked if request.choices[group] != choices[group])
    for group in changed:
        if group not in ("scheduler", "hardware"):
            raise UsageError(
                f"Cannot resume with {group}={request.choices[group]}: the run has {group}={choices[group]}. "
                "Leave it out, or start a new run from its weights with train.init_from."
            )
        choices[group] = request.choices[group]
        base[group] = _switch_option(group, base, choices, request, recompose)

    flat = dict(flatten(saved))
    # Repeating the first command changes nothing, even where the engine has filled in an `auto` since.
    typed = [
        t
        for t in request.typed
        if t.key in _ONE_OFF
        or t.key.partition(".")[0] in changed
        or not (flat.get(t.key, ...) == t.value or (t.line in saved_lines and t.value in ("auto", None)))
    ]
    if any(t.key == "train.init_from" and t.line not in saved_lines for t in typed):
        raise UsageError("train.init_from has no effect with resume, which brings its own weights. Keep one.")
    request = replace(request, base=base, layers=[], typed=typed, choices=choices)
    return _finish(merge(request, keep_batch=True), typed)


def _switch_option(
    group: str,
    base: Mapping[str, Any],
    choices: Mapping[str, str | None],
    request: Request,
    recompose: Callable[[list[str]], Request],
) -> dict[str, Any]:
    old = base[group]
    if group == "hardware":  # other devices, the same arithmetic
        return {
            **old,
            **{key: request.base[group][key] for key in ("device", "processes", "needs_launcher", "threads")},
        }
    # A recipe may carry values for the new schedule.
    picks = [f"{name}={choices[name]}" for name in ("scheduler", "recipe") if choices[name]]
    new: dict[str, Any] = merge(recompose(picks)).values[group]
    warmup = (*WARMUP_LENGTHS, "start_lr", "warmup_from_zero")
    if all(key in old and key in new for key in warmup):
        new.update({key: old[key] for key in warmup})
    return new


def _escape(value: Any) -> Any:
    """A saved config is resolved already: a '${' in it is text."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _finish(merged: Merged, typed: list[Typed]) -> tuple[Config, list[str]]:
    try:
        values: Any = OmegaConf.to_container(OmegaConf.create(merged.values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}. Set or correct it.") from None
    if isinstance(values["eval"], dict) and values["eval"]["mode"] is None:
        words = set(re.split(r"[\W_]", str(values["eval"]["metric"]).lower()))
        values["eval"]["mode"] = "max" if words & _HIGHER_IS_BETTER and not words & _LOWER_IS_BETTER else "min"
    config = validate(values)
    _check_together(config, {t.key for t in typed if t.value is not None})

    # A run may be resumed from another directory.
    if config.data.get("path") is not None and str(config.data.get("_target_")).startswith("trainer."):
        config.data["path"] = _absolute(config.data["path"])
    if config.train.init_from is not None:
        config.train.init_from = _absolute(config.train.init_from)
    return config, merged.notes


def _absolute(path: Any) -> Any:
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    return os.path.abspath(os.path.expanduser(str(path)))  # noqa: PTH100, PTH111  (symlinks stay as typed)


def _check_together(config: Config, typed: set[str]) -> None:
    train, optimizer = config.train, config.optimizer
    if not optimizer.lr and optimizer.blr is None:
        raise UsageError("The optimizer has no learning rate. Set optimizer.lr or optimizer.blr above 0.")
    if train.max_steps is None and train.max_epochs is None:
        raise UsageError("The run has no length. Set train.max_steps or train.max_epochs.")
    if train.effective_batch_size is None and train.batch_size is None:
        raise UsageError("The run has no batch size. Set train.effective_batch_size.")
    if optimizer.lr and (keys := sorted(key for key in typed if key.startswith("lr_scaling."))):
        raise UsageError(
            f"{keys[0]} has no effect: optimizer.lr={optimizer.lr:g} is used as given. "
            "Set optimizer.blr in its place to have the rate scaled."
        )
    if "hardware.loss_scale" in typed and config.hardware.precision != "fp16":
        raise UsageError(
            f"hardware.loss_scale has no effect with hardware.precision={config.hardware.precision}. "
            "Add hardware.precision=fp16, or leave it out."
        )
    if config.eval.only and train.init_from is None and config.resume is None:
        raise UsageError("eval.only=true needs weights. Add train.init_from=PATH or resume=PATH.")

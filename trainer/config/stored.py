"""Lays a command over the config that a run stored. Whether the result may be resumed is for `start/` to say."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trainer.config.layers import OPTION_GROUPS, WARMUP_LENGTHS, Request, Typed, combine, flatten, leaves, merge
from trainer.config.lora_base import with_base
from trainer.config.resolve import finish
from trainer.config.roles import role_of
from trainer.config.schema import Config, Role
from trainer.config.secrets import map_texts, read_again, what_is_withheld
from trainer.errors import UsageError

Recompose = Callable[[list[str]], Request]


def restored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the values that it takes from the environment."""
    values: dict[str, Any] = map_texts(lambda key, text: read_again(key, text, stored["from_env"]), stored)
    return values


_UNSET = ("auto", None)
_DEVICE_KEYS = ("device", "processes", "needs_launcher", "threads", "shard_size")


def overlay(
    request: Request, saved: Mapping[str, Any], saved_lines: list[str], recompose: Recompose, is_branch: bool
) -> tuple[Config, list[str]]:
    """The stored config with the command's overrides and options over it, and notes for the plan."""
    stored = with_base(restored(saved), next((t.value for t in reversed(request.typed) if t.key == "model.name"), None))
    base = map_texts(lambda _, text: text.replace("${", "\\${"), stored)  # it is resolved already, so this is text
    choices = base.pop("choices")
    switched = {key: request.choices[key] for key in request.picked if request.choices[key] != choices.get(key)}
    choices |= switched

    # An option that is picked anew replaces the old one.
    anew = merge(request, strict=False)  # what the command would give as a new run
    composed = anew.values
    if "hardware" in switched:  # other devices, and unless its file says otherwise the same arithmetic
        base["hardware"] |= {key: request.base["hardware"][key] for key in _DEVICE_KEYS}
    if "scheduler" in switched:  # the run's recipe may carry values for the new schedule
        picks = [f"{group}={choices[group]}" for group in ("scheduler", "recipe") if choices[group]]
        composed["scheduler"] = merge(recompose(picks)).values["scheduler"]
    packages = {key: key.rpartition("@")[2] for key in switched if key.partition("@")[0] in OPTION_GROUPS}
    for package in packages.values():
        _replace_option(base, composed, package)

    # These count as typed: what any other picked file states, and a credential that the command has in a file.
    asked = dict(leaves(composed)) | dict(flatten(composed))
    files = [request.picked_values[key] for key in request.picked & {"hardware", *switched} - packages.keys()]
    withheld = [key for key, value in leaves(stored) if what_is_withheld(value)]
    stated = tuple(f"{key}." for key in anew.stated)
    given_again = [key for key in withheld if asked.get(key) is not None and f"{key}.".startswith(stated)]
    keys = [*dict(flatten(combine(files))), *given_again]
    implied = {key: asked[key] for key in keys if key in asked}
    # What belongs to one command starts unset: null, or false.
    of_command = {key: value for key, value in flatten(stored) if role_of(key) is Role.COMMAND or key == "eval.only"}
    implied |= {key: False if isinstance(value, bool) else None for key, value in of_command.items()}
    if is_branch:
        implied["checkpoint.mirror"] = None  # it holds the run that is branched from

    # Repeating the first command changes nothing, even where the engine has filled in an `auto` since.
    old, replaced = dict(flatten(stored)), tuple(f"{package}." for package in (*switched, *packages.values()))

    def new_ones(entries: list[Typed]) -> list[Typed]:
        new: list[Typed] = []
        for number, entry in enumerate(entries):
            is_outdated = entry.key in old and any(later.key == entry.key for later in entries[number + 1 :])
            is_same = old.get(entry.key, ...) == entry.value or (entry.line in saved_lines and entry.value in _UNSET)
            sets_anew = entry.key.startswith((*replaced, *(f"{earlier.key}." for earlier in new)))
            new += [entry] if not is_outdated and (sets_anew or not is_same) else []
        return new

    typed = _with_implied(request.typed, implied)
    if any(entry.key.partition(".")[0] not in Config.model_fields for entry in new_ones(typed)):
        typed = _with_implied(typed, _interpolations_of_own_keys(saved_lines, recompose))
    request = replace(request, base=base, layers=[], typed=new_ones(typed), choices=choices)
    merged = merge(request, keep_batch=True)
    _require_credentials(merged.values, set(withheld) - {entry.key for entry in typed})
    return finish(merged, request.typed)


def _with_implied(typed: list[Typed], values: Mapping[str, Any]) -> list[Typed]:
    """`typed`, after an override for each of the `values` whose key it does not set."""
    keys = {entry.key for entry in typed}
    return [*(Typed(key, value, "", adds=True) for key, value in values.items() if key not in keys), *typed]


def _require_credentials(values: Mapping[str, Any], withheld: set[str]) -> None:
    used = Config.model_fields.keys() - {"wandb"}  # W&B's labels and the user's own keys are only recorded
    for key, value in leaves(values):
        if key in withheld and key.partition(".")[0] in used and (lack := what_is_withheld(value)):
            raise UsageError(f"Cannot resume: {key} {lack}, or set the key to null.")


def _replace_option(base: dict[str, Any], composed: dict[str, Any], package: str) -> None:
    """Takes the option at the dotted key `package` from `composed`. A new schedule keeps the warm-up of the old."""
    *sections, last = package.split(".")
    for section in sections:
        base[section] = base.get(section) or {}
        base, composed = base[section], composed.get(section) or {}
    old, new = base.get(last) or {}, composed.get(last)
    warmup = (*WARMUP_LENGTHS, "start_lr", "warmup_from_zero")
    base[last] = new | {key: old[key] for key in warmup} if new and old.keys() & new.keys() >= {*warmup} else new


def _interpolations_of_own_keys(saved_lines: list[str], recompose: Recompose) -> dict[str, str]:
    """The values that the first command took from keys of the user's own, such as `${paths.root}/images`."""
    with contextlib.suppress(UsageError):
        written = merge(recompose(saved_lines), strict=False).values
        own = tuple(f"${{{key}{end}" for key in written if key not in Config.model_fields for end in ".}")
        return {key: text for key, text in leaves(written) if isinstance(text, str) and any(k in text for k in own)}
    return {}

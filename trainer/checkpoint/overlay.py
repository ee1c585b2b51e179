"""Lays a command over the config that a run stored. Whether the result may be resumed is for `resume` to say."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from trainer.checkpoint.stored_config import leaves, map_texts, restored
from trainer.config.layers import WARMUP_LENGTHS, Request, Typed, flatten, merge
from trainer.config.resolve import finish
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.secrets import what_is_withheld

Recompose = Callable[[list[str]], Request]

_NOT_INHERITED = {"resume": None, "dry_run": False, "train.time_limit": None, "eval.only": False}
_PLACEMENT = ("device", "processes", "needs_launcher", "threads")


def overlay(
    request: Request, saved: Mapping[str, Any], saved_lines: list[str], recompose: Recompose
) -> tuple[Config, list[str]]:
    """The stored config with the command's overrides and options over it, and notes for the plan."""
    stored = restored(saved)
    base = map_texts(lambda _, text: text.replace("${", "\\${"), stored)  # it is resolved already, so this is text
    choices = base.pop("choices")
    composed = merge(request, strict=False).values  # what the command would give as a new run
    switched = {
        group: request.choices[group] for group in request.picked if request.choices[group] != choices.get(group)
    }
    choices |= switched
    if "hardware" in switched:  # other devices, and unless its file says otherwise the same arithmetic
        base["hardware"] |= {key: request.base["hardware"][key] for key in _PLACEMENT}
    if "tracker" in switched:
        base["tracker"] = composed["tracker"]
    if "scheduler" in switched:  # a recipe may carry values for the new schedule
        picks = [f"{group}={choices[group]}" for group in ("scheduler", "recipe") if choices[group]]
        base["scheduler"] = _with_same_warmup(merge(recompose(picks)).values["scheduler"], base["scheduler"])

    # These count as typed too: a credential that the command has in a file, and what a file that it picks states.
    asked = dict(leaves(composed)) | dict(flatten(composed))
    withheld = [key for key, value in leaves(stored) if what_is_withheld(value)]
    keys = [key for key in withheld if asked.get(key) is not None] + _stated_keys(request)
    implied = _NOT_INHERITED | {key: asked[key] for key in keys if key in asked}
    typed_keys = {typed.key for typed in request.typed}
    if any(key.partition(".")[0] not in Config.model_fields for key in (*keys, *typed_keys)):
        implied = _interpolations_of_own_keys(saved_lines, recompose) | implied
    candidates = [Typed(key, value, "", adds=True) for key, value in implied.items() if key not in typed_keys]

    # Repeating the first command changes nothing, even where the engine has filled in an `auto` since.
    old = dict(flatten(stored))
    typed = [
        t
        for t in (*candidates, *request.typed)
        if t.key.partition(".")[0] in switched
        or not (old.get(t.key, ...) == t.value or (t.line in saved_lines and t.value in ("auto", None)))
    ]
    config, notes = finish(
        merge(replace(request, base=base, layers=[], typed=typed, choices=choices), keep_batch=True), typed
    )
    for key, value in leaves(config.model_dump()):
        if key in withheld and key not in (*typed_keys, *implied) and (lack := what_is_withheld(value)):
            raise UsageError(f"Cannot resume: {key} {lack}, or set the key to null.")
    return config, notes


def _with_same_warmup(new: dict[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    warmup = (*WARMUP_LENGTHS, "start_lr", "warmup_from_zero")
    return new | {key: old[key] for key in warmup} if all(key in old and key in new for key in warmup) else new


def _stated_keys(request: Request) -> list[str]:
    return []


def _interpolations_of_own_keys(saved_lines: list[str], recompose: Recompose) -> dict[str, str]:
    """The values that the first command took from keys of the user's own, such as `${paths.root}/images`."""
    with contextlib.suppress(UsageError):
        written = merge(recompose(saved_lines), strict=False).values
        own = tuple(f"${{{key}{end}" for key in written if key not in Config.model_fields for end in ".}")
        return {key: text for key, text in leaves(written) if isinstance(text, str) and any(k in text for k in own)}
    return {}

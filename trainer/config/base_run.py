"""`lr_scaling.base` as it is stored: with every key in which the base differs, also through an interpolation."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.config.layers import LENGTHS, combine, flatten, nested
from trainer.config.schema import Config
from trainer.errors import UsageError, suggest

_OF_TRAIN = tuple(f"train.{key}" for key in ("effective_batch_size", *LENGTHS))


def has_a_rule(key: str) -> bool:
    return key.startswith(("model.", "task.")) or key in _OF_TRAIN


def resolved_base(
    written: Mapping[str, Any], resolved: Mapping[str, Any], interpolate: Callable[[Any], Any]
) -> dict[str, Any] | None:
    """`written` is the config with its interpolations left in."""
    base = resolved["lr_scaling"].get("base")
    if not isinstance(base, Mapping):
        return base
    named, own = {key: value for key, value in flatten(base) if value != {}}, dict(flatten(resolved))
    named = {key: value for key, value in named.items() if value is not None or key not in _OF_TRAIN}
    for key in named:
        is_users = key in own and key.partition(".")[0] not in Config.model_fields
        if not (has_a_rule(key) or is_users) or key.endswith("_target_"):
            raise UsageError(
                f"lr_scaling.base.{key}: no rule transfers settings over that "
                f"key.{suggest(key, filter(has_a_rule, own))} A base differs in sizes of the model or the task, in "
                "train.effective_batch_size, or in its length."
            )
    if len(lengths := [key for key in named if key.startswith("train.max_")]) > 1:
        raise UsageError(f"lr_scaling.base has two lengths, {lengths[0]} and {lengths[1]}. Keep one.")
    changed = interpolate(combine([written, *(nested(key, value) for key, value in named.items())]))
    differing = {key: value for key, value in flatten(changed) if key in named or value != own.get(key)}
    return combine(nested(key, value) for key, value in differing.items() if has_a_rule(key)) or None

"""What a resumed run may change."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from trainer.config.layers import flatten
from trainer.errors import UsageError

_INVOCATION = ("resume", "dry_run", "train.time_limit", "train.init_from", "eval.only", "sweep.*")
# The fingerprint judges moved data.
_PLACES = ("data.path", "data.*.path", "data.root", "data.*.root")
_BOOKKEEPING = ("hardware.*", "choices.hardware", "wandb.*", "log.*", "checkpoint.*", "eval.every", *_PLACES)
_SPLIT = ("train.batch_size", "train.grad_accum", "eval.batch_size")
GROUP_SETTINGS = ("weight_decay", "betas", "eps", "momentum")
_CURVE = (
    *("optimizer.lr", "optimizer.blr", "optimizer.adamw_lr", "lr_scaling.*"),
    *("train.max_steps", "train.max_epochs", "scheduler.*", "choices.scheduler"),
)
_OTHER = (
    "train.clip_grad_norm",
    "train.ema_decay",
    "eval.*",
    *(f"optimizer.{key}" for key in GROUP_SETTINGS),
)


class Changes:
    def __init__(self, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        old, new = dict(flatten(saved)), dict(flatten(now))
        self.values = {
            key: (old.get(key), new.get(key))
            for key in {**old, **new}
            if old.get(key) != new.get(key) and not _matches(key, _INVOCATION)
        }

    def refuse_fixed(self) -> None:
        for key in self.values:
            if not _matches(key, (*_BOOKKEEPING, *_SPLIT, *_CURVE, *_OTHER)):
                self._refuse(key, "it is part of what the run is")

    def refuse_curve(self) -> None:
        for key in self.values:
            if _matches(key, _CURVE):
                self._refuse(key, "torch's schedulers keep their own state, so rate, length and schedule are fixed")

    def of_training(self) -> list[str]:
        """The changed keys that need further updates or evaluations to have an effect."""
        return [key for key in self.values if not _matches(key, (*_BOOKKEEPING, *_SPLIT))]

    def describe(self) -> list[str]:
        hidden = ("scheduler.*",) if "choices.scheduler" in self.values else ()
        return [self._show(key) for key in self.values if not _matches(key, hidden)]

    def _show(self, key: str) -> str:
        old, new = ("null" if value is None else value for value in self.values[key])
        return f"{key.removeprefix('choices.')}: {old} → {new}"

    def _refuse(self, key: str, reason: str) -> None:
        raise UsageError(
            f"Cannot resume with a changed {self._show(key)}: {reason}. "
            "Leave it as it was, or start a new run from these weights with train.init_from."
        )


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)

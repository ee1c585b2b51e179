"""The rungs of a ladder and the run that is forecast: their overrides, and what they would take."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader

from trainer.compare.candidate import Candidate, key_of
from trainer.config.base_run import has_a_rule
from trainer.config.layers import LENGTHS, Request, flatten, merge
from trainer.config.overrides import parse_lines, quote
from trainer.config.roles import role_of
from trainer.config.schema import Config, Role
from trainer.errors import UsageError
from trainer.plan.run import plan_batch

Compose = Callable[[tuple[str, ...]], tuple[Config, Request]]


def planned(lines: Sequence[str], compose: Compose) -> dict[str, Any]:
    """The summary of a dry run. It is made in this process, which so has to import torch."""
    from trainer.launch.dry_run import plan_here

    config, request = compose(tuple(lines))
    return plan_here(
        config, merge(request).stated, config.train.effective_batch_size or plan_batch(config, 1).effective
    )


def carried_to(text: str, candidate: Candidate, compose: Compose, loader: ConfigLoader) -> list[str]:
    """The overrides in `text`, and those that make the candidate's own config their base."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{str(error).lower()}. Write it as you would in a shell.") from None
    if any(override.is_sweep_override() for override in parse_lines(words, loader)):
        raise UsageError("it gives a key several values. Write one rung for each.")
    if tuned := next(filter(candidate.starts.get, map(key_of, words)), None):
        raise UsageError(f"it sets {tuned}, which is tuned. Leave it out of one of the two.")
    own, larger = candidate.config, compose(tuple(candidate.lines_with({}, words)))[0]
    if None in (own.train.effective_batch_size, larger.train.effective_batch_size):
        raise UsageError("the batch would depend on the ranks. Set train.effective_batch_size.")
    before, after = (dict(flatten(config.model_dump())) for config in (own, larger))
    changed = [key for key in before | after if before.get(key) != after.get(key)]
    for key in changed:
        is_of_result = key.startswith(("data.", "optimizer.", "lr_scaling.", "eval.me", "eval.mo", "eval.max", "seed"))
        if key in ("choices.model", "choices.task") or (is_of_result and role_of(key) is not Role.EXECUTION):
            raise UsageError(
                f"it changes {key.removeprefix('choices.')}. A larger run has the same model, data, objective and "
                "optimizer, at other sizes, with another batch or for another length."
            )
    named = dict(flatten(own.lr_scaling.base.model_dump(exclude_defaults=True))) if own.lr_scaling.base else {}
    keys = [key for key in changed if has_a_rule(key) and key not in named and not key.startswith("train.max_")]
    has_other_samples = any(key.startswith(("train.max_", "train.effective_batch_size")) for key in changed)
    if has_other_samples and not any(key.startswith("train.max_") for key in named):
        keys += [f"train.{key}" for key in LENGTHS if before[f"train.{key}"]]
    if not (keys or any(map(has_a_rule, changed))):
        raise UsageError("it is no larger than the command's own run. Change a size of the model, or the length.")
    return [*words, *(f"lr_scaling.base.{key}={_written(before.get(key))}" for key in keys)]


def _written(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return quote(value) if isinstance(value, str) else "null" if value is None else str(value)

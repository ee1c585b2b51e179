"""Finds the number that each of `ramps` moves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.config.instantiate import parameters
from trainer.config.schema import Config, RampSettings
from trainer.engine.averaging import Ema
from trainer.engine.capturable import is_task_declared
from trainer.engine.learner import Learner
from trainer.engine.phase import Phase, config_key, group_names
from trainer.engine.ramps import Ramp
from trainer.errors import UsageError, suggest

Target = tuple[Any, Callable[[float], object]]  # its value now, and how to write another
_FRACTIONS = ("betas", "momentum", "normuon_beta", "shampoo_beta", "ema_decay")


def build_ramps(
    config: Config, max_steps: int, learner: Learner, phases: Sequence[Phase], ema: Ema | None
) -> list[Ramp]:
    """Before the optimizers' states are restored, so that their groups still have the config's values."""
    ramps: list[Ramp] = []
    for name, settings in config.ramps.items():
        key, end = settings.key, settings.end_step or max_steps
        try:
            _check(settings, end, ramps)
            first, write = _target(key, config, learner, phases, ema)
            if isinstance(first, bool) or not isinstance(first, int | float):
                hint = f"Name one of its parts, as in {key}.0." if isinstance(first, list | tuple) else "Give it one."
                raise UsageError(f"{key} is {first!r}, and no number to start from. {hint}")
        except UsageError as error:
            raise UsageError(f"ramps.{name}: {error}") from None
        ramps.append(Ramp(name, key, float(first), settings.to, settings.curve, settings.start_step, end, write))
    return ramps


def _check(settings: RampSettings, end: int, earlier: Sequence[Ramp]) -> None:
    key, parts = settings.key, settings.key.split(".")
    if end <= settings.start_step:
        raise UsageError(f"it starts at step {settings.start_step} and ends at {end}. Lower its start_step.")
    if other := next((ramp for ramp in earlier if ramp.key == key), None):
        raise UsageError(f"ramps.{other.name} moves {key} too. Keep one of them.")
    if parts[0] != "task":
        if parts[-1] in ("lr", "blr", "adamw_lr", "initial_lr"):
            raise UsageError("the learning rate follows the scheduler. Choose one of those instead.")
        limit = 1 if any(part in _FRACTIONS for part in parts) else torch.inf
        if not (0 <= settings.to < limit or (key, settings.to) == ("train.ema_decay", 1)):
            raise UsageError(f"{key} cannot be {settings.to:g}. Give a `to` from 0 to below {limit}.")


def _target(key: str, config: Config, learner: Learner, phases: Sequence[Phase], ema: Ema | None) -> Target:
    if key == "train.ema_decay":
        return config.train.ema_decay, functools.partial(setattr, ema, "decay")
    if key.startswith("task."):
        return _of_task(key, learner)
    for phase in phases:
        if key.startswith(prefix := config_key(phase.name, "optimizer.")):
            return _of_optimizer(key, key.removeprefix(prefix), phase)
    raise UsageError(
        f"{key} cannot be moved. Name a setting of optimizer or of phases.NAME.optimizer, train.ema_decay, or "
        "task.NAME."
    )


def _of_optimizer(key: str, setting: str, phase: Phase) -> Target:
    (name, _, part), optimizer = setting.partition("."), phase.optimizer
    factors = {}  # by the index of each group that follows the ramp; loading a state replaces the groups themselves
    for index, (label, group) in enumerate(zip(group_names(optimizer), optimizer.param_groups, strict=True)):
        if name in group and not (name == "weight_decay" and group["params"][0] in phase.with_own_decay):
            factors[index] = phase.carried[label].factors.get(name, 1) if label in phase.carried else 1
    if not factors:
        cause = "every group has a decay of its own" if name == "weight_decay" else "the optimizer has no such setting"
        raise UsageError(f"{key} moves nothing, as {cause}.{suggest(name, optimizer.defaults.keys() - {name})}")

    def write(value: float) -> None:
        for index, factor in factors.items():
            old = (group := optimizer.param_groups[index])[name]
            group[name] = (
                type(old)(value if str(i) == part else x for i, x in enumerate(old)) if part else value * factor
            )

    first, factor = next((optimizer.param_groups[index][name], factor) for index, factor in factors.items())
    if part:
        parts = {str(index): x for index, x in enumerate(first)} if isinstance(first, list | tuple) else {}
        return parts.get(part), write
    if type(first) is int and first > 1:
        raise UsageError(f"{key} is a count, and a ramp would make it a fraction. Leave it as it is.")
    return first if factor == 1 else first / factor, write


def _of_task(key: str, learner: Learner) -> Target:
    *path, name = key.split(".")[1:]
    owner = functools.reduce(lambda part, attribute: getattr(part, attribute, None), path, learner.task)
    write: Callable[[Any], object]
    if isinstance(owner, functools.partial) and name in parameters(owner):  # a function's argument
        first, write = parameters(owner)[name].default, functools.partial(owner.keywords.__setitem__, name)
    elif hasattr(owner, name):
        first, write = getattr(owner, name), functools.partial(setattr, owner, name)
    else:
        known = getattr(owner, "__dict__", {})
        raise UsageError(f"the task has no attribute {key[5:]}.{suggest(name, known)} Keep the number under that name.")
    if isinstance(first, Tensor):
        if first.requires_grad or key[5:] in learner.task_module.state_dict():
            raise UsageError(f"{key} is saved with the task's weights. Make it a plain number.")
        return first.item() if first.numel() == 1 else first, first.fill_
    if learner.device.torch.type == "cuda" and is_task_declared(learner.task) and isinstance(first, float | int):
        # A CUDA graph would freeze a number. It is a tensor without the graph too, as that rounds otherwise.
        write(number := torch.zeros((), device=learner.device.torch))
        write = number.fill_
    return first, write

"""Builds an optimizer's schedule."""

import math
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config.instantiate import filled, instantiate, is_curve, locate, parameters, required
from trainer.config.schema import Scheduler
from trainer.engine.schedule import Schedule
from trainer.errors import UsageError, passed_through_users_code
from trainer.plan.run import Plan
from trainer.schedules import Curve, CurveLR


def build_schedule(settings: Scheduler, key: str, label: str, plan: Plan, optimizer: Optimizer, mode: str) -> Schedule:
    """`key` is where its settings stand in the config, `label` names it in messages, and `mode` is `eval.mode`."""
    node, every = settings.node, 1
    peaks = [float(group["lr"]) for group in optimizer.param_groups]
    if settings.interval == "epoch":
        if is_curve(node) or plan.steps_per_epoch is None:
            raise UsageError(
                f"{key}.interval=epoch is for torch's schedulers on data of a known length. "
                f"Leave it out; our schedules take lengths in epochs, as in {key}.warmup_epochs."
            )
        every = plan.steps_per_epoch
    try:
        if is_curve(node):
            curve = _curve(node, key, plan)
            return Schedule(CurveLR(optimizer, curve), optimizer, plan.peak_lr, peaks, 1, curve.description)
        derived = _derived_arguments(math.ceil(plan.max_steps / every), peaks, mode)
        scheduler = _torch_scheduler(node, key, optimizer, derived)
    except (ValueError, TypeError) as error:
        if passed_through_users_code(error):
            raise
        names_key = str(error).split("=")[0].split(" ")[0] in node
        raise UsageError(f"{label}: {key}.{error}" if names_key else f"{label}: {error}") from None
    if isinstance(scheduler, ReduceLROnPlateau) and every != 1:
        raise UsageError(f"{key}.interval has no effect: plateau moves at each evaluation. Set eval.every.")
    if not isinstance(scheduler, ReduceLROnPlateau):
        _check_can_be_stepped(scheduler, key, settings.interval)
    arguments = filled(node, key, derived.get).items()
    shown = ", ".join(f"{k}={v}" for k, v in arguments if k[0] != "_" and isinstance(v, int | float | str))
    when = "evaluation" if isinstance(scheduler, ReduceLROnPlateau) else "update" if every == 1 else "epoch"
    text = f"{type(scheduler).__name__}({shown}), stepped per {when}"
    return Schedule(scheduler, optimizer, plan.peak_lr, peaks, every, text)


def _check_can_be_stepped(scheduler: Any, key: str, interval: str | None) -> None:
    name = type(scheduler).__name__
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise UsageError(f"{key} is a {name}. A scheduler needs step(), state_dict() and load_state_dict().")
    needs = {*required(scheduler.step)} - {"epoch"}
    if needs or any(isinstance(part, ReduceLROnPlateau) for part in vars(scheduler).values()):
        raise UsageError(
            f"{name}.step() needs {min(needs, default='a metric')}. To follow a metric, use {key}=plateau."
        )
    if getattr(scheduler, "t_in_epochs", False) and interval != "epoch":
        raise UsageError(f"{name} counts in epochs. Set {key}.interval=epoch, or +{key}.t_in_epochs=false.")


def _curve(node: Mapping[str, Any], key: str, plan: Plan) -> Curve:
    target = locate(node, key)
    of_run = {"peak_lr": plan.peak_lr, "total_steps": plan.max_steps, "steps_per_epoch": plan.steps_per_epoch}
    taken = {name: value for name, value in of_run.items() if name in parameters(target)}
    curve = instantiate({**node, **taken}, key)
    return curve if isinstance(curve, Curve) else Curve(curve, plan.peak_lr, node["_target_"])


def _derived_arguments(length: int, peaks: list[float], mode: str) -> dict[str, Any]:
    """What torch's schedulers are given for an argument that is null."""
    return {
        "T_max": length,
        "total_steps": length,
        "step_size": math.ceil(length / 3),
        "milestones": [math.ceil(length / 2), math.ceil(length * 3 / 4)],
        "max_lr": peaks,
        "mode": mode,
    }


def _torch_scheduler(node: Mapping[str, Any], key: str, optimizer: Optimizer, derived: Mapping[str, Any]) -> Any:
    """It gets the optimizer, and so do the schedulers among its arguments, as in SequentialLR."""

    def is_scheduler(value: Any) -> bool:
        return isinstance(value, Mapping) and "_target_" in value and "optimizer" in parameters(locate(value, key))

    def built(value: Any, inner_key: str) -> Any:
        if isinstance(value, list):
            return [built(item, f"{inner_key}.{index}") for index, item in enumerate(value)]
        return _torch_scheduler(value, inner_key, optimizer, derived) if is_scheduler(value) else value

    node = filled(node, key, derived.get)
    nesting = [
        name for name, value in node.items() if any(map(is_scheduler, value if isinstance(value, list) else [value]))
    ]
    inner = {name: built(node[name], f"{key}.{name}") for name in nesting}
    make = instantiate({name: node[name] for name in node.keys() - inner.keys()} | {"_partial_": True}, key)
    is_keyword = "optimizer" in list(parameters(make.func))[1:]  # as in ChainedScheduler
    return (
        make(optimizer=optimizer, **inner) if is_keyword else make.func(optimizer, *make.args, **make.keywords, **inner)
    )

"""Builds the scheduler, and steps it when its kind wants to be stepped."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config.instantiate import filled, instantiate, is_curve, is_ours, locate, parameters
from trainer.config.plan import Plan
from trainer.config.schema import Config
from trainer.errors import UsageError
from trainer.schedules import Curve, CurveLR


class Schedule:
    def __init__(self, config: Config, plan: Plan, optimizer: Optimizer) -> None:
        self._plan, self._optimizer, self._mode = plan, optimizer, config.eval.mode
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self._main = self._peaks.index(plan.peak_lr if plan.peak_lr in self._peaks else max(self._peaks))
        node, self._every = config.scheduler.node, 1
        self.is_curve = is_curve(node)
        if config.scheduler.interval == "epoch":
            if self.is_curve or plan.steps_per_epoch is None:
                raise UsageError(
                    "scheduler.interval=epoch is for torch's schedulers on data of a known length. "
                    "Leave it out; our schedules take lengths in epochs, as in scheduler.warmup_epochs."
                )
            self._every = plan.steps_per_epoch
        try:
            self.scheduler: Any = self._curve(node) if self.is_curve else self._from_torch(node, "scheduler")
        except (ValueError, TypeError) as error:
            if not (is_ours(node) or node["_target_"].startswith("torch.")):
                raise
            raise UsageError(f"scheduler={config.choices['scheduler']}: {_with_keys(str(error), node)}") from None
        self.follows_metric = isinstance(self.scheduler, ReduceLROnPlateau)
        if self.follows_metric and self._every != 1:
            raise UsageError("scheduler.interval has no effect: plateau moves at each evaluation. Set eval.every.")

    def _curve(self, node: Mapping[str, Any]) -> CurveLR:
        plan, takes = self._plan, parameters(locate(node, "scheduler"))
        run = {
            "peak_lr": plan.peak_lr,
            "total_steps": plan.max_steps,
            "steps_per_epoch": plan.steps_per_epoch,
        }
        curve = instantiate({**node, **{k: v for k, v in run.items() if k in takes or is_ours(node)}}, "scheduler")
        return CurveLR(
            self._optimizer,
            curve if isinstance(curve, Curve) else Curve(curve, plan.peak_lr, node["_target_"]),
        )

    def _from_torch(self, node: Mapping[str, Any], key: str) -> Any:
        takes = list(parameters(locate(node, key)))
        if key != "scheduler" and "optimizer" not in takes:
            return instantiate(node, key)
        length = math.ceil(self._plan.max_steps / self._every)
        derived = {
            "T_max": length,
            "total_steps": length,
            "step_size": math.ceil(length / 3),
            "milestones": [math.ceil(length / 2), math.ceil(length * 3 / 4)],
            "max_lr": self._peaks,
            "mode": self._mode,
        }
        node = filled({**node, "_partial_": False}, key, derived.get)
        if key == "scheduler":
            self._node = node
        if "optimizer" in takes[1:]:  # as in ChainedScheduler
            return instantiate({**node, "optimizer": self._optimizer}, key, nested=self._from_torch)
        return instantiate(node, key, self._optimizer, nested=self._from_torch)

    def rate(self) -> float:
        """The rate of the next update, at the run's peak."""
        if self.is_curve:
            return float(self.scheduler.curve(self.scheduler.last_epoch))
        main = float(self._optimizer.param_groups[self._main]["lr"])
        return main * (self._plan.peak_lr / (self._peaks[self._main] or 1.0))

    def after_update(self, step: int) -> None:
        if not self.follows_metric and step % self._every == 0:
            self.scheduler.step()

    def after_evaluation(self, objective: float) -> None:
        if self.follows_metric:
            self.scheduler.step(objective)

    def describe(self) -> str:
        if self.is_curve:
            return str(self.scheduler.curve.description)
        keys = [f"{k}={v}" for k, v in self._node.items() if k[0] != "_" and isinstance(v, int | float | str)]
        when = "evaluation" if self.follows_metric else "update" if self._every == 1 else "epoch"
        return f"{type(self.scheduler).__name__}({', '.join(keys)}), stepped per {when}"

    def preview(self, step: int, points: int) -> list[float]:
        """The rates at evenly spaced updates after `step`. Uses up one of torch's schedulers."""
        last = self._plan.max_steps - 1
        steps = [step + round(i * (last - step) / max(points - 1, 1)) for i in range(points)]
        if self.is_curve:
            return [self.scheduler.curve(at) for at in steps]
        rates = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that no optimizer step came first
            for at in steps:
                while step < at:
                    step += 1
                    self.after_update(step)
                rates.append(self.rate())
        return rates


def _with_keys(message: str, node: Mapping[str, Any]) -> str:
    """A message that starts with an argument's name gets the whole key."""
    return f"scheduler.{message}" if message.split("=")[0].split(" ")[0] in node else message

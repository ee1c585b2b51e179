"""Builds the scheduler, and steps it when its kind wants to be stepped."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.checkpoint.state import is_plain
from trainer.config.instantiate import filled, instantiate, is_curve, is_ours, locate, parameters
from trainer.config.plan import Plan
from trainer.config.schema import Scheduler
from trainer.errors import UsageError
from trainer.schedules import Curve, CurveLR

_PREVIEW_STEPS = 20_000  # of one of torch's schedulers, which can only be stepped one by one


class Schedule:
    """The learning rate of one optimizer: one of our curves, or one of torch's schedulers.

    `key` is where its settings stand in the config, and `label` names it in messages.
    """

    def __init__(self, settings: Scheduler, key: str, label: str, plan: Plan, optimizer: Optimizer, mode: str) -> None:
        self._key, self._plan, self._optimizer, self._mode = key, plan, optimizer, mode
        self._peaks = [float(group["lr"]) for group in optimizer.param_groups]
        self._main = self._peaks.index(plan.peak_lr if plan.peak_lr in self._peaks else max(self._peaks))
        node, self._every = settings.node, 1
        self.is_curve = is_curve(node)
        if settings.interval == "epoch":
            if self.is_curve or plan.steps_per_epoch is None:
                raise UsageError(
                    f"{key}.interval=epoch is for torch's schedulers on data of a known length. "
                    f"Leave it out; our schedules take lengths in epochs, as in {key}.warmup_epochs."
                )
            self._every = plan.steps_per_epoch
        try:
            self.scheduler: Any = self._curve(node) if self.is_curve else self._from_torch(node, key)
        except (ValueError, TypeError) as error:
            if not (is_ours(node) or node["_target_"].startswith("torch.")):
                raise
            names_key = str(error).split("=")[0].split(" ")[0] in node
            raise UsageError(f"{label}: {key}.{error}" if names_key else f"{label}: {error}") from None
        self.follows_metric = isinstance(self.scheduler, ReduceLROnPlateau)
        if self.follows_metric and self._every != 1:
            raise UsageError(f"{key}.interval has no effect: plateau moves at each evaluation. Set eval.every.")

    def _curve(self, node: Mapping[str, Any]) -> CurveLR:
        plan, takes = self._plan, parameters(locate(node, self._key))
        run = {"peak_lr": plan.peak_lr, "total_steps": plan.max_steps, "steps_per_epoch": plan.steps_per_epoch}
        curve = instantiate({**node, **{k: v for k, v in run.items() if k in takes or is_ours(node)}}, self._key)
        curve = curve if isinstance(curve, Curve) else Curve(curve, plan.peak_lr, node["_target_"])
        return CurveLR(self._optimizer, curve)

    def _from_torch(self, node: Mapping[str, Any], key: str) -> Any:
        takes = list(parameters(locate(node, key)))
        if key != self._key and "optimizer" not in takes:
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
        if key == self._key:
            self._node = node
        if "optimizer" in takes[1:]:  # as in ChainedScheduler
            return instantiate({**node, "optimizer": self._optimizer}, key, nested=self._from_torch)
        return instantiate(node, key, self._optimizer, nested=self._from_torch)

    def rate(self) -> float:
        """Returns the learning rate of the next update, for a group whose peak is the plan's."""
        if self.is_curve:
            return float(self.scheduler.curve(self.scheduler.last_epoch))
        return self.rate_of(self._optimizer.param_groups)

    def rate_of(self, groups: Sequence[Mapping[str, Any]]) -> float:
        """Returns that rate as it follows from the optimizer's groups, which may be saved ones."""
        return float(groups[self._main]["lr"]) * (self._plan.peak_lr / (self._peaks[self._main] or 1.0))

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

    def preview(self, step: int, points: int) -> tuple[list[float], int]:
        """The rates at evenly spaced updates after `step`, and the last of those. Uses up one of torch's schedulers."""
        last = self._plan.max_steps - 1
        last = last if self.is_curve else min(last, step + _PREVIEW_STEPS * self._every)
        steps = [step + round(i * (last - step) / max(points - 1, 1)) for i in range(points)]
        if self.is_curve:
            return [self.scheduler.curve(at) for at in steps], last + 1
        rates = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that no optimizer step came first
            for before, at in itertools.pairwise([step, *steps]):
                for _ in range(at // self._every - before // self._every):
                    self.after_update(self._every)
                rates.append(self.rate())
        return rates, last + 1

    def state_dict(self) -> dict[str, Any]:
        """Less the functions that some schedulers keep, which the config rebuilds."""
        return {key: value for key, value in self.scheduler.state_dict().items() if is_plain(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)

"""A curve, and the LRScheduler that makes every parameter group follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


@dataclass(frozen=True)
class Curve:
    """`curve(t)` is the rate of the update that follows `t` finished ones."""

    rate: Callable[[int], float]
    peak_lr: float
    description: str = ""

    def __call__(self, step: int) -> float:
        return self.rate(step)


class CurveLR(LRScheduler):
    """Sets each group's rate to the curve's, times the group's own peak over the curve's peak."""

    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        self.curve = curve
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rate, peak = self.curve(self.last_epoch), self.curve.peak_lr
        groups = self.optimizer.param_groups
        return [rate * (group.setdefault("initial_lr", group["lr"]) / peak) for group in groups]

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

"""Steps a scheduler per update, epoch or evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config.instantiate import required
from trainer.schedules import CurveLR
from trainer.storage.snapshot import unsaveable


class Schedule:
    """The learning rate of one optimizer: a curve, which is a function of the step, or one of torch's schedulers."""

    def __init__(
        self, scheduler: Any, optimizer: Optimizer, peak_lr: float, group_peaks: list[float], every: int, text: str
    ) -> None:
        """`every` is the number of updates between two steps of the scheduler, and `text` describes it."""
        self.scheduler, self._optimizer, self.every, self.description = scheduler, optimizer, every, text
        self.is_curve = isinstance(scheduler, CurveLR)
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)
        self._takes_epoch = "epoch" in required(scheduler.step)  # as timm's do
        # The logged learning rate is read from this group, and scaled to the run's peak.
        self._group = group_peaks.index(peak_lr if peak_lr in group_peaks else max(group_peaks))
        self._to_peak = peak_lr / (group_peaks[self._group] or 1.0)

    def lr(self) -> float:
        """Returns the learning rate of the next update, for a group whose peak is the plan's."""
        if self.is_curve:
            return float(self.scheduler.curve(self.scheduler.last_epoch))
        return self.lr_of(self._optimizer.param_groups)

    def lr_of(self, groups: Sequence[Mapping[str, Any]]) -> float:
        """Returns that learning rate as it follows from the optimizer's groups, which may be saved ones."""
        return float(groups[self._group]["lr"]) * self._to_peak

    def after_update(self, step: int) -> None:
        if not self.follows_metric and step % self.every == 0:
            self.scheduler.step(*[step // self.every] * self._takes_epoch)
        if self._takes_epoch and hasattr(self.scheduler, "step_update"):
            self.scheduler.step_update(step)

    def after_evaluation(self, value: float) -> None:
        if self.follows_metric:
            self.scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        """Less the functions that some schedulers keep, which the config rebuilds."""
        return {key: value for key, value in self.scheduler.state_dict().items() if not unsaveable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)

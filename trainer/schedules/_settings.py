"""Turns a schedule's ways to give a length or a rate into checked numbers."""

import math
from dataclasses import dataclass
from typing import Any

from trainer.optim.checks import Checks, is_number

check = Checks("{key}={value!r}")


def _steps(key: str, value: Any) -> int:
    return check.whole(key, int(value) if is_number(value) and value == int(value) else value, low=0)  # 1e3 too


def floor(value: float) -> int:
    return math.floor(value + 1e-9)  # 0.29 * 100 is 28.999...


def _at_most_one(**ways: Any) -> None:
    given = [key for key, value in ways.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} are alternatives: set only one.")


@dataclass(frozen=True)
class Warmup:
    """The run and the warm-up, as every schedule takes them."""

    peak_lr: float
    total_steps: int
    steps_per_epoch: int | None = None
    warmup_steps: int | None = None
    warmup_epochs: float | None = None
    warmup_ratio: float | None = None
    start_lr: float | None = None
    warmup_from_zero: bool = True

    def __post_init__(self) -> None:
        if check.number("the peak learning rate", self.peak_lr) == 0:
            raise ValueError("the peak learning rate is 0: it must be above 0.")
        _at_most_one(warmup_steps=self.warmup_steps, warmup_epochs=self.warmup_epochs, warmup_ratio=self.warmup_ratio)
        check.flag("warmup_from_zero", self.warmup_from_zero)
        if self.start_lr is not None:
            self.up_to_peak("start_lr", self.start_lr)
            if not self.warmup_from_zero:
                raise ValueError("start_lr has no effect with warmup_from_zero=false: set only one.")

    def up_to_peak(self, key: str, rate: float) -> float:
        if check.number(key, rate) > self.peak_lr:
            raise ValueError(f"{key}={rate:g} is above the peak learning rate {self.peak_lr:g}. Lower it.")
        return rate

    def in_steps(self, key: str, epochs: float) -> int:
        if self.steps_per_epoch is None:
            raise ValueError(f"{key} needs data of a known length. Give this length in steps.")
        return floor(check.number(key, epochs) * self.steps_per_epoch)

    def length(self, default: int | None = None) -> int:
        if self.warmup_steps is not None:
            key, steps = "warmup_steps", _steps("warmup_steps", self.warmup_steps)
        elif self.warmup_epochs is not None:
            key, steps = "warmup_epochs", self.in_steps("warmup_epochs", self.warmup_epochs)
        elif self.warmup_ratio is None and default is not None:
            return default
        else:
            ratio = 0.05 if self.warmup_ratio is None else check.number("warmup_ratio", self.warmup_ratio)
            key, steps = "warmup_ratio", max(floor(ratio * self.total_steps + 0.5), int(ratio > 0))
        if steps > self.total_steps:
            raise ValueError(
                f"{key}={getattr(self, key)} gives a warm-up of {steps} updates, longer than the run's "
                f"{self.total_steps}. Shorten the warm-up or lengthen the run."
            )
        return steps

    def rate(self, step: int, length: int) -> float:
        if not self.warmup_from_zero:
            return self.peak_lr
        if self.start_lr is None:
            return self.peak_lr * (step + 1) / length
        return self.start_lr + (self.peak_lr - self.start_lr) * step / length


@dataclass(frozen=True)
class Decay(Warmup):
    """A warm-up, and a decay to a final rate."""

    final_lr: float | None = None
    final_lr_ratio: float | None = None
    decay_start_steps: int | None = None
    decay_end_steps: int | None = None
    decay_end_epoch: float | None = None
    decay_end_offset: int | None = None

    def final(self) -> float:
        _at_most_one(final_lr=self.final_lr, final_lr_ratio=self.final_lr_ratio)
        if self.final_lr is not None:
            return self.up_to_peak("final_lr", self.final_lr)
        ratio = check.number("final_lr_ratio", 0 if self.final_lr_ratio is None else self.final_lr_ratio)
        if ratio > 1:
            raise ValueError(
                f"final_lr_ratio={ratio:g} ends above the peak learning rate {self.peak_lr:g}. Use 0 to 1."
            )
        return ratio * self.peak_lr

    def end(self) -> int:
        _at_most_one(
            decay_end_steps=self.decay_end_steps,
            decay_end_epoch=self.decay_end_epoch,
            decay_end_offset=self.decay_end_offset,
        )
        if self.decay_end_steps is not None:
            return _steps("decay_end_steps", self.decay_end_steps)
        if self.decay_end_epoch is not None:
            return self.in_steps("decay_end_epoch", self.decay_end_epoch)
        return self.total_steps + _steps("decay_end_offset", self.decay_end_offset or 0)

    def start(self, warmup: int, end: int) -> int:
        if self.decay_start_steps is None:
            return warmup
        start = _steps("decay_start_steps", self.decay_start_steps)
        if start > end:
            raise ValueError(f"decay_start_steps={start} is after the decay's end at {end}. Lower it.")
        return max(start, warmup)

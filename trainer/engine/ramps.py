"""Ramps: numbers that move with the step. They keep no state, so they resume exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Ramp:
    name: str
    key: str
    first: float
    last: float
    curve: str
    start_step: int
    end_step: int
    write: Callable[[float], object]

    def value(self, step: int) -> float:
        """After `step` updates."""
        done = min(max((step - self.start_step) / (self.end_step - self.start_step), 0), 1)
        done = (1 - math.cos(math.pi * done)) / 2 if self.curve == "cosine" else done
        return self.first + (self.last - self.first) * done

"""Learning rates as pure functions of the step, and one LRScheduler that applies them."""

from trainer.schedules.curves import constant, cosine, linear, myle, noop, polynomial, wsd
from trainer.schedules.scheduler import Curve, CurveLR

__all__ = ["Curve", "CurveLR", "constant", "cosine", "linear", "myle", "noop", "polynomial", "wsd"]

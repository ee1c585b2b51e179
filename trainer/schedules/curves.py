"""The schedules. `keys` are the fields of `Warmup` or `Decay`; docs/schedules.md has the formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from trainer.schedules._settings import Decay, Warmup, check, floor
from trainer.schedules.scheduler import Curve

# What is left of the way from the final rate to the peak, when a share p of the decay is gone.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


def noop(peak_lr: float, total_steps: int, steps_per_epoch: int | None = None) -> Curve:
    """The peak learning rate throughout, with no warm-up."""
    settings = Warmup(peak_lr, total_steps, steps_per_epoch)
    return _after_warmup(settings, 0, lambda step: peak_lr, f"constant at {peak_lr:.3g}")


def constant(peak_lr: float, total_steps: int, *, steps_per_epoch: int | None = None, **keys: Any) -> Curve:
    """A warm-up, and then the peak learning rate. `keys` are those of the warm-up, such as `warmup_steps`."""
    settings = Warmup(peak_lr, total_steps, steps_per_epoch, **keys)
    return _after_warmup(settings, settings.length(), lambda step: peak_lr, f"constant at {peak_lr:.3g}")


def myle(peak_lr: float, total_steps: int, *, steps_per_epoch: int | None = None, **keys: Any) -> Curve:
    """A warm-up, and then a decay with the inverse square root of the step."""
    settings = Warmup(peak_lr, total_steps, steps_per_epoch, **keys)
    warmup = settings.length()
    if warmup == 0:
        raise ValueError("myle's learning rate is peak × √(warm-up / step): set warmup_steps to 1 or more, not 0.")
    return _after_warmup(settings, warmup, lambda step: peak_lr * math.sqrt(warmup / step), "inverse square root decay")


def linear(peak_lr: float, total_steps: int, *, steps_per_epoch: int | None = None, **keys: Any) -> Curve:
    """A warm-up, and then a linear decay. `keys` are settings such as `warmup_steps` and `final_lr`."""
    return _to_final_rate(Decay(peak_lr, total_steps, steps_per_epoch, **keys), _SHAPES["linear"], "linear")


def cosine(peak_lr: float, total_steps: int, *, steps_per_epoch: int | None = None, **keys: Any) -> Curve:
    """A warm-up, and then a cosine decay. `keys` are settings such as `warmup_steps` and `final_lr`."""
    return _to_final_rate(Decay(peak_lr, total_steps, steps_per_epoch, **keys), _SHAPES["cosine"], "cosine")


def polynomial(
    peak_lr: float, total_steps: int, power: float = 2.0, *, steps_per_epoch: int | None = None, **keys: Any
) -> Curve:
    """A warm-up, and then a decay with that power of the share of the run that is left."""
    check.number("power", power)
    return _to_final_rate(
        Decay(peak_lr, total_steps, steps_per_epoch, **keys), lambda p: (1 - p) ** power, f"power-{power:g}"
    )


def wsd(
    peak_lr: float,
    total_steps: int,
    stage_ratio: Sequence[float] = (0.05, 0.75, 0.2),
    decay: str = "linear",
    *,
    steps_per_epoch: int | None = None,
    **keys: Any,
) -> Curve:
    """Warm-up, stable and decay. `stage_ratio` has the share of the run that each of these stages takes."""
    settings = Decay(peak_lr, total_steps, steps_per_epoch, **keys)
    is_triple = isinstance(stage_ratio, list | tuple) and len(stage_ratio) == 3
    if not is_triple or not math.isclose(sum(check.number("stage_ratio", r) for r in stage_ratio), 1, abs_tol=1e-6):
        raise ValueError(f"stage_ratio={stage_ratio} must be three shares that sum to 1, as [0.05,0.75,0.2].")
    final = settings.final()
    for key, rate in (("start_lr", settings.start_lr), ("final_lr", final)):
        if rate == peak_lr:
            raise ValueError(f"{key}={rate:g} must be below the peak learning rate {peak_lr:g} for wsd. Lower it.")

    def exponential(p: float) -> float:
        return float((peak_lr * (final / peak_lr) ** p - final) / (peak_lr - final))

    shapes = {**_SHAPES, "exponential": exponential}
    check.choice("decay", decay, shapes)
    if shapes[decay] is exponential and final == 0:
        raise ValueError("decay=exponential never reaches 0: set final_lr or final_lr_ratio above 0.")

    first, hold, last = (floor(ratio * total_steps) for ratio in stage_ratio)
    warmup = settings.length(default=first)
    start, end = first + hold, first + hold + last
    if settings.decay_start_steps is not None:
        start, end = settings.start(warmup, settings.end()), settings.end()
    if warmup > start:
        raise ValueError(
            f"the warm-up of {warmup} updates runs into the decay, which starts at {start}. "
            "Shorten it, or change stage_ratio."
        )
    return _decaying(settings, warmup, start, end, shapes[decay], decay)


def _to_final_rate(settings: Decay, shape: Callable[[float], float], name: str) -> Curve:
    warmup = settings.length()
    end = max(settings.end(), warmup)
    return _decaying(settings, warmup, settings.start(warmup, end), end, shape, name)


def _decaying(settings: Decay, warmup: int, start: int, end: int, shape: Callable[[float], float], name: str) -> Curve:
    peak, final = settings.peak_lr, settings.final()

    def rate(step: int) -> float:
        if step >= end:
            return final
        return final + (peak - final) * shape(max(step - start, 0) / max(end - start, 1))

    hold = f"hold until {start}, then " if start > warmup else ""
    return _after_warmup(settings, warmup, rate, f"{hold}{name} decay to {final:.3g} at {end}")


def _after_warmup(settings: Warmup, warmup: int, rest: Callable[[int], float], description: str) -> Curve:
    def rate(step: int) -> float:
        return settings.rate(step, warmup) if step < warmup else rest(step)

    if warmup:
        kind = "warm-up" if settings.warmup_from_zero else "the peak"
        description = f"{kind} for {warmup} update{'s' if warmup > 1 else ''}, then {description}"
    return Curve(rate, settings.peak_lr, description)

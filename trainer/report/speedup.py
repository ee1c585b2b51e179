"""How many times sooner a candidate reaches a value than the baseline does."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from trainer.report import intervals
from trainer.report.criterion import Criterion
from trainer.report.settings import Setting

MIN_LENGTHS = 3
_SIGNS = {"more than": ">", "at least": "≥", "less than": "<"}


class Point(NamedTuple):
    """What some training came to. A lower cost is better."""

    updates: float
    seconds: float
    cost: float


@dataclass(frozen=True)
class Speedup:
    """The baseline's updates and seconds, each divided by the candidate's."""

    updates: float
    seconds: float
    bound: Literal["more than", "at least", "less than"] | None = None
    is_rough: bool = False  # read in mid-run
    interval: tuple[float, float] | None = None  # of `updates`; an end is NaN if it lies beyond the lengths that ran

    @property
    def range_text(self) -> str:
        if self.interval is None:
            return ""
        low, high = (f"{end:.2f}" if math.isfinite(end) else "" for end in self.interval)
        ends = f"{low} to {high}" if low and high else f"{low} or more" if low else f"up to {high}"
        return f" ({ends})" if low or high else " (the seeds rule out no other)"

    def text(self, factor: float, short: bool = False) -> str:
        bound = "" if self.bound is None else _SIGNS[self.bound] if short else f"{self.bound} "
        return f"{bound}{factor:.2f}×" if math.isfinite(factor) else ""


def from_lengths(baseline: Sequence[Point], own: Sequence[Point], cost: float) -> Speedup:
    """Takes complete runs, the shortest first, and the candidate's final cost. Nothing is extrapolated.

    If the baseline's runs do not span that cost, both are timed to the nearest one that they do span.
    """
    target = min(max(cost, min(point.cost for point in baseline)), baseline[0].cost)
    theirs = _reach(baseline, target)
    if own[0].cost < target:
        return Speedup(*_ratios(theirs, own[0]), "more than")
    if all(point.cost > target for point in own):
        return Speedup(*_ratios(theirs, own[-1]), "less than")
    return Speedup(*_ratios(theirs, _reach(own, target)))


def interval(
    baseline: Sequence[Setting], own: Sequence[Setting], judged: Setting, sign: int
) -> tuple[float, float] | None:
    """The speed-ups that a paired test does not rule out at 95%, as by Fieller's method. None with one seed.

    One side keeps its length. The other's runs are interpolated, seed by seed, to each length that they span.
    """
    costs = [sign * setting.mean for setting in baseline]
    is_spanned = min(costs) <= sign * judged.mean <= costs[0]
    edge = baseline[0 if sign * judged.mean > costs[0] else costs.index(min(costs))]
    fixed, varied = (judged, baseline) if is_spanned else (edge, own)
    seeds = [seed for seed in fixed.seeds if all(seed in setting.seeds for setting in varied)]
    if len(seeds) < 2:
        return None
    known = np.log([setting.updates for setting in varied])
    lengths = np.linspace(known[0], known[-1], 2001)
    gaps = np.array([np.interp(lengths, known, [s.seeds[seed] for s in varied]) - fixed.seeds[seed] for seed in seeds])
    margins = intervals.t_critical(len(seeds) - 1) * gaps.std(0, ddof=1) / math.sqrt(len(seeds))  # (lengths,)
    excess = np.abs(gaps.mean(0)) - margins
    possible = np.flatnonzero(excess <= max(0, excess.min()))[[0, -1]]
    ends = np.where((possible == 0) | (possible == len(lengths) - 1), np.nan, np.exp(lengths[possible]))
    ends = np.where([possible[0] == len(lengths) - 1, possible[1] == 0], np.exp(lengths[possible]), ends)
    low, high = ends / fixed.updates if is_spanned else fixed.updates / ends[::-1]
    return float(low), float(high)


def from_curves(baseline: Setting, own: Setting, objective: Criterion) -> Speedup | None:
    """Times both to the baseline's final value. A run is then cut off before its decay, so it could do better."""
    theirs, ours = _mean_curve(baseline, objective), _mean_curve(own, objective)
    if min(len(theirs), len(ours)) < 2:  # One evaluation is no curve.
        return None
    their_first, our_first = (next((p for p in curve if p.cost <= theirs[-1].cost), None) for curve in (theirs, ours))
    assert their_first is not None
    bound: Literal["at least", "less than"] = "at least" if our_first else "less than"
    return Speedup(*_ratios(their_first, our_first or ours[-1]), None if own is baseline else bound, is_rough=True)


def _reach(points: Sequence[Point], cost: float) -> Point:
    """Returns the shortest run that ends at `cost`, by straight lines over the logarithm of the length."""
    index = next(index for index, point in enumerate(points) if point.cost <= cost)
    if index == 0:
        return points[0]
    short, long = points[index - 1], points[index]
    share = (short.cost - cost) / (short.cost - long.cost)
    updates, seconds = (a ** (1 - share) * b**share for a, b in zip(short[:2], long[:2], strict=True))
    return Point(updates, seconds, cost)


def _ratios(theirs: Point, ours: Point) -> tuple[float, float]:
    updates, seconds = (a / b if b > 0 else math.nan for a, b in zip(theirs[:2], ours[:2], strict=True))
    return updates, seconds


def _mean_curve(setting: Setting, objective: Criterion) -> list[Point]:
    """Returns the mean over the runs at each step that all have logged."""
    curves = [run.curves[objective.metric] for run in setting.finished if objective.metric in run.curves]
    if len(curves) < len(setting.finished):
        return []
    steps = functools.reduce(np.intersect1d, [curve.steps[np.isfinite(curve.values)] for curve in curves])
    logged = [np.stack([c.seconds, objective.sign * c.values])[:, np.isin(c.steps, steps)] for c in curves]  # (R, 2, N)
    seconds, costs = sum(part / len(logged) for part in logged)  # type: ignore[misc]
    return list(map(Point, steps.tolist(), seconds.tolist(), costs.tolist()))

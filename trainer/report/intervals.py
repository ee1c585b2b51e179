"""Student's t intervals for a mean over seeds and for the gap between two settings, and Holm's correction."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Gap:
    """How much higher one setting's values are than another's. With one seed, only `mean` is known."""

    mean: float = math.nan
    margin: float = math.nan  # half the width of the 95% interval
    p_value: float = math.nan  # two-sided
    pairs: int = 0  # the seeds that both had, or 0 if the test is unpaired

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin


def gap(values: Mapping[str, float], reference: Mapping[str, float]) -> Gap:
    """Takes values by seed. Tests the differences if two or more seeds are shared, else goes by Welch."""
    differences = [values[seed] - reference[seed] for seed in values if seed in reference]
    if len(differences) > 1:
        return _tested(mean(differences), _standard_error(differences), len(differences) - 1, len(differences))
    sides = list(values.values()), list(reference.values())
    centre = mean(sides[0]) - mean(sides[1])
    if min(map(len, sides)) < 2:
        return Gap(centre)
    error, freedom = math.hypot(*map(_standard_error, sides)), 1.0
    if 0 < error < math.inf:
        freedom = 1 / sum((_standard_error(side) / error) ** 4 / (len(side) - 1) for side in sides)
    return _tested(centre, error, freedom, pairs=0)


def holm(p_values: Sequence[float]) -> list[bool]:
    """Says which tests are significant, such that the chance of any false one is at most 5%."""
    significant = [False] * len(p_values)
    for passed, index in enumerate(np.argsort(p_values)):  # NaN comes last
        if not p_values[index] < 0.05 / (len(p_values) - passed):
            break
        significant[index] = True
    return significant


@functools.lru_cache(64)
def t_critical(freedom: float) -> float:
    """The t whose ± range holds 95% of Student's distribution."""
    return float(stats.t.ppf(0.975, freedom))


def mean(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values) if values else math.nan


def margin(values: Sequence[float]) -> float:
    """Half the width of the mean's 95% interval; NaN for fewer than two values."""
    return t_critical(len(values) - 1) * _standard_error(values) if len(values) > 1 else math.nan


def _tested(centre: float, error: float, freedom: float, pairs: int) -> Gap:
    t = abs(centre) / error if error else math.inf if centre else 0.0
    return Gap(centre, t_critical(freedom) * error, float(2 * stats.t.sf(t, freedom)), pairs)


def _standard_error(values: Sequence[float]) -> float:
    centre = mean(values)
    # hypot, because the square of a diverged run's perplexity overflows.
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) * (len(values) - 1))

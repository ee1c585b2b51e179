"""Student's t intervals, for a mean over seeds and for the gap between two such means."""

import functools
import math
from collections.abc import Sequence

import numpy as np


@functools.cache
def t_critical(freedom: float) -> float:
    """The t whose ± range holds 95% of Student's distribution; `freedom` is any real number from 1."""
    # With t = √freedom × tan(angle), the density is proportional to cos(angle)^(freedom − 1).
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def mean(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values) if values else math.nan


def margin(values: Sequence[float]) -> float:
    """Half the width of the mean's 95% interval; NaN for fewer than two values."""
    return t_critical(len(values) - 1) * _standard_error(values) if len(values) > 1 else math.nan


def gap_margin(first: Sequence[float], second: Sequence[float]) -> float:
    """Half the width of Welch's 95% interval for the gap between two means; NaN if either has one value."""
    if min(len(first), len(second)) < 2:
        return math.nan
    error = math.hypot(_standard_error(first), _standard_error(second))
    if not 0 < error < math.inf:
        return error
    freedom = 1 / sum((_standard_error(side) / error) ** 4 / (len(side) - 1) for side in (first, second))
    return t_critical(freedom) * error


def _standard_error(values: Sequence[float]) -> float:
    centre = mean(values)
    # hypot, because the square of a diverged run's perplexity overflows.
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) * (len(values) - 1))

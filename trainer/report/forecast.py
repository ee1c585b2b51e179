"""Fits L = E + A·C^−α to losses L at compute C, and forecasts the loss of a larger run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, stats

_RUNGS_FOR_A_FLOOR = 5
_FLOORS = np.linspace(0, 0.95, 39)  # E, as shares of the lowest loss
_MISFITS = np.geomspace(0.002, 0.05, 12)  # how far a rung may lie off the law, as shares of its loss


@dataclass(frozen=True)
class PowerLaw:
    floor: float  # E
    log_scale: float  # of A
    exponent: float  # α

    def __call__(self, flops: float) -> float:
        return float(self.floor + np.exp(self.log_scale - self.exponent * np.log(flops)))


def fit_law(flops: Sequence[float], losses: Sequence[float]) -> PowerLaw:
    """By least squares in the logarithm. Fewer than five rungs cannot tell E, which is then 0."""
    x, y = np.log(flops), np.array(losses)

    def with_floor(floor: float) -> PowerLaw:
        slope, intercept = np.polyfit(x, np.log(y - floor), 1, w=1 - floor / y)
        return PowerLaw(float(floor), float(intercept), -float(slope))

    def misfit(floor: float) -> float:
        return float(np.square(np.log(list(map(with_floor(floor), flops)) / y)).sum())

    if len(y) < _RUNGS_FOR_A_FLOOR:
        return with_floor(0.0)
    return with_floor(optimize.minimize_scalar(misfit, bounds=(0, _FLOORS[-1] * y.min()), method="bounded").x)


def is_steepening(flops: Sequence[float], losses: Sequence[float], target: float, lowest: float) -> bool:
    """Whether the rungs bend down, which no such law does, and so much that they head below `lowest` at `target`."""
    x = np.log(np.divide(flops, target))
    parabola = np.polynomial.Polynomial.fit(x, np.log(losses), 2)
    first, last = (-parabola.deriv()(end) for end in (x.min(), x.max()))
    return bool(last > 2 * first and parabola(0) < np.log(lowest))


def interval(flops: Sequence[float], seeds: Sequence[Sequence[float]], target: float) -> tuple[float, float]:
    """Holds the loss of one run at `target` FLOPs with 95%. `seeds` has each rung's losses.

    It allows for the seeds, for rungs that lie off the law, and for any floor that the rungs do not rule out: a floor
    that few rungs cannot show is what makes a forecast too low. Each pair of a floor and a misfit is weighted by
    how likely it makes the rungs' means.
    """
    means, counts = np.array([np.mean(values) for values in seeds]), np.array(list(map(len, seeds)))  # (R,)
    squares = sum(np.square(np.divide(values, mean) - 1).sum() for values, mean in zip(seeds, means, strict=True))
    of_a_seed = squares / max(1, (counts - 1).sum())  # its variance, in shares of the loss
    x = np.stack([np.ones(len(means)), np.log(np.divide(flops, target))], 1)  # (R, 2); the intercept is the forecast
    normal = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    draws, weights = [], []
    for floor in _FLOORS * means.min():
        y = np.log(means - floor)
        for misfit in _MISFITS:
            deviations = means * np.sqrt(misfit**2 + of_a_seed / counts)
            precisions = ((means - floor) / deviations) ** 2  # of y
            covariance = np.linalg.inv(x.T * precisions @ x)
            fitted = covariance @ (x.T * precisions @ y)
            squared_error = precisions @ (y - x @ fitted) ** 2
            # A priori the floor is uniform, and so are the law's height in the loss and its slope at the rungs.
            prior = np.log(np.mean(means - floor)) * 2
            weights.append(prior + (np.log(np.linalg.det(covariance)) - squared_error) / 2 - np.log(deviations).sum())
            above = np.exp(fitted[0])
            own = (misfit**2 + of_a_seed) * ((floor + above) / above) ** 2
            draws.append(floor + above * np.exp(np.minimum(normal * np.sqrt(covariance[0, 0] + own), 20)))
    shares = np.repeat(np.exp(np.subtract(weights, max(weights))), len(normal))
    order = np.argsort(losses := np.concatenate(draws))
    low, high = np.interp([0.025, 0.975], np.cumsum(shares[order]) / shares.sum(), losses[order])
    forecast = fit_law(flops, list(means))(target)
    return min(float(low), forecast), max(float(high), forecast)

"""`data.sample_weights`: samples are drawn with replacement, each draw a function of the seed and its number."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainer.config.instantiate import instantiate, locate
from trainer.errors import UsageError
from trainer.loading.inspect import labels_of
from trainer.loading.loader import Reader
from trainer.loading.seeding import derive, mix
from trainer.plan.origin import Origin

_KEY = "data.sample_weights"


class WeightedOrder:
    def __init__(self, weights: np.ndarray, batch_size: int, seed: int, origin: Origin | None = None) -> None:
        self._origin = origin or Origin()
        self._ends, self._batch_size, self._seed = np.cumsum(weights / weights.max()), batch_size, seed

    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        draws = self._origin.first_sample(position, self._batch_size) + np.arange(self._batch_size)
        uniform = ((mix(draws, derive("weighted", self._seed)) >> np.uint64(11)) + 1) * 2.0**-53  # in (0, 1]
        return np.searchsorted(self._ends, uniform * self._ends[-1]), mix(draws, derive("augmentation", self._seed))


def sample_weights(setting: Any, reader: Reader) -> np.ndarray:
    """One weight for each of the reader's samples."""
    if setting == "balanced":
        if (labels := labels_of(reader)) is None:
            raise UsageError(
                f"{_KEY}=balanced needs one class number a sample. Give a _target_ that makes the weights."
            )
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / counts[classes]
    if not isinstance(setting, Mapping):
        raise UsageError(f"{_KEY}={setting} must be balanced, or a _target_ that is called with the training set.")
    locate(setting, _KEY)
    made, size = instantiate(setting, _KEY, reader.dataset), len(reader.dataset)
    try:
        weights = np.asarray(made, dtype=np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"{_KEY} gave a {type(made).__name__}. Return a list of {size} numbers.") from None
    if weights.shape != (size,):
        raise UsageError(f"{_KEY} gave shape {weights.shape}. Return one weight for each of the {size} samples.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise UsageError(
            f"{_KEY} must be finite, at least 0 and not all 0, and are {weights.min()} to {weights.max()}."
        )
    return weights

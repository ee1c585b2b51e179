"""Which samples an update takes: a function of the seed and the position alone."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from trainer.loading.seeding import derive, mix
from trainer.plan.origin import Origin

_CHUNK = 1 << 16
_ROUNDS = 6


class MicroBatch(NamedTuple):
    """The samples of one forward pass."""

    data: Any
    sample_ids: np.ndarray  # each sample's number: in the run when training, in its data set when evaluating


Passes = list[MicroBatch | None]  # one rank's part of an update: None for a pass in which it has no samples


class AnyOrder(Protocol):
    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and augmentation seeds of the effective batch that follows `position` earlier ones."""


class Order:
    """The shuffled order of a data set's epochs, from which any batch can be read without those before it."""

    def __init__(self, samples: int, batch_size: int, drop_last: bool, seed: int, origin: Origin | None = None) -> None:
        self._samples, self._batch_size, self._drop_last, self._seed = samples, batch_size, drop_last, seed
        self._origin = origin or Origin()
        self._cached_epoch, self._cached = -1, range(0)
        self._indices = self._seeds = np.empty(0)

    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, start = self._origin.place(position, self._batch_size, self._samples, self._drop_last)
        stop = min(start + self._batch_size, self._samples)
        if epoch != self._cached_epoch or start < self._cached.start or stop > self._cached.stop:
            self._cached_epoch, self._cached = epoch, range(start, min(stop + _CHUNK, self._samples))
            self._indices = permute(
                np.arange(start, self._cached.stop), self._samples, derive("order", self._seed, epoch)
            )
            self._seeds = mix(self._indices, derive("augmentation", self._seed, epoch))
        rows = slice(start - self._cached.start, stop - self._cached.start)
        return self._indices[rows], self._seeds[rows]


class Among(NamedTuple):
    """An order of only some samples of a data set."""

    indices: np.ndarray
    order: AnyOrder

    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        places, seeds = self.order.batch(position)
        return self.indices[places], seeds


def permute(entries: np.ndarray, size: int, key: int) -> np.ndarray:
    """The `entries` of a random permutation of range(size), without holding a large one in memory."""
    if size <= _CHUNK:
        return np.argsort(mix(np.arange(size), key), kind="stable")[entries]
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = entries.astype(np.uint64)
    pending = np.arange(len(values))
    # A Feistel network permutes the next power of four; values beyond `size` go through it again.
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (mix(right, derive(key, round_)) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)

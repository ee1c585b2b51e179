"""Which samples an update takes: a function of the seed and the position alone."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from trainer.loading.seeding import derive, mix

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

    def __init__(self, samples: int, batch_size: int, batches_per_epoch: int, seed: int) -> None:
        self._samples, self._batch_size = samples, batch_size
        self._per_epoch, self._seed = batches_per_epoch, seed
        self._per_chunk = -(-_CHUNK // batch_size)
        self._cached_chunk = (-1, -1)
        self._indices = self._seeds = np.empty(0)

    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, batch = divmod(position, self._per_epoch)
        chunk, batch = divmod(batch, self._per_chunk)
        if self._cached_chunk != (epoch, chunk):
            self._cached_chunk, size = (epoch, chunk), self._per_chunk * self._batch_size
            entries = np.arange(chunk * size, min((chunk + 1) * size, self._samples))
            self._indices = permute(entries, self._samples, derive("order", self._seed, epoch))
            self._seeds = mix(self._indices, derive("augmentation", self._seed, epoch))
        rows = slice(batch * self._batch_size, (batch + 1) * self._batch_size)
        return self._indices[rows], self._seeds[rows]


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

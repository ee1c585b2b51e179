"""Which source, and which of its samples, comes at each point of a run on a mixture."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.loading.order import permute
from trainer.loading.seeding import derive, mix
from trainer.plan.origin import Origin

_CHUNK = 1 << 13


class Share(NamedTuple):
    """A source's part in a mixture. The sources' samples are numbered one after another, this one's from `start`."""

    name: str
    weight: float  # above 0
    start: int
    samples: int


class MixtureOrder:
    """Takes turns between the sources by their weights. Each goes through shuffled epochs of its own."""

    def __init__(self, shares: Sequence[Share], batch_size: int, seed: int, origin: Origin | None = None) -> None:
        self._shares, self._batch_size, self._seed = shares, batch_size, seed
        self._origin = origin or Origin()
        self._per_chunk = -(-_CHUNK // batch_size)
        self._chunk = -1
        self._indices = self._seeds = np.empty(0)

    def batch(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices and augmentation seeds of the effective batch that follows `position` earlier ones."""
        chunk, batch = divmod(position - self._origin.position, self._per_chunk)
        if chunk != self._chunk:
            self._fill(chunk)
        rows = slice(batch * self._batch_size, (batch + 1) * self._batch_size)
        return self._indices[rows], self._seeds[rows]

    def _fill(self, chunk: int) -> None:
        size = self._per_chunk * self._batch_size
        self._chunk, self._indices, self._seeds = chunk, np.empty(size, np.int64), np.empty(size, np.uint64)
        first = self._origin.samples - self._origin.mixed_from + chunk * size
        for share, counts in draws(self._shares, first + np.arange(size + 1)):
            rows = np.flatnonzero(np.diff(counts))  # where its count rises, it has the turn
            epochs, entries = np.divmod(counts[rows] + self._origin.drawn.get(share.name, 0), share.samples)
            for epoch in np.unique(epochs).tolist():
                own = epochs == epoch
                indices = permute(entries[own], share.samples, derive("order", self._seed, share.name, epoch))
                self._indices[rows[own]] = share.start + indices
                self._seeds[rows[own]] = mix(indices, derive("augmentation", self._seed, share.name, epoch))


def draws(shares: Sequence[Share], totals: np.ndarray) -> Iterator[tuple[Share, np.ndarray]]:
    """Yields each source with how many of the run's first n samples are its own, for each n in `totals`.

    The sources are halved again and again, and each half gets its exact part, rounded. So no count is further from
    its exact value than half a sample for each halving.
    """
    if len(shares) <= 1:
        yield from ((share, totals) for share in shares)
        return
    first, second = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    part = sum(share.weight for share in first) / sum(share.weight for share in shares)
    counts = np.floor(totals * part + 0.5).astype(np.int64)
    yield from draws(first, counts)
    yield from draws(second, totals - counts)


def drawn_before(shares: Sequence[Share], origin: Origin, sample: int) -> dict[str, int]:
    """How many samples each source has given before the run's sample of that number."""
    since = {share.name: int(count) for share, (count,) in draws(shares, np.array([sample - origin.mixed_from]))}
    return {name: origin.drawn.get(name, 0) + since.get(name, 0) for name in {**origin.drawn, **since}}


def describe_shares(shares: Sequence[Share], samples: int) -> Iterator[str]:
    """Yields a line for each source, on how often a run of so many `samples` sees it."""
    total = sum(share.weight for share in shares)
    for share, (count,) in draws(shares, np.array([samples])):
        times = count / share.samples
        shown = f"{times:,.0f}" if times >= 100 else f"{times:.3g}"
        yield f"{share.name}: {100 * share.weight / total:.3g}%, its {share.samples:,} samples seen {shown} times"

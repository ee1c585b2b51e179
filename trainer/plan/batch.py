"""How the effective batch is split over ranks and micro-batches."""

import math
from dataclasses import dataclass, replace

from trainer.errors import UsageError


@dataclass(frozen=True)
class BatchSplit:
    """Each of the `ranks` makes `grad_accum` passes over its part of the `effective` batch.

    With a `size`, the micro-batches belong to the run: the batch is cut first, and the ranks take whole ones in turn.
    Without, it is cut into `grad_accum` parts, and each of those is shared out over the ranks.
    """

    effective: int
    ranks: int
    grad_accum: int
    depends_on_ranks: bool = False
    size: int | None = None

    @property
    def count(self) -> int:
        """The micro-batches of a whole batch, on all ranks."""
        return math.ceil(self.effective / self.size) if self.size else self.ranks * self.grad_accum

    @property
    def micro(self) -> int:
        """The most samples in one micro-batch."""
        return math.ceil(self.effective / self.count)

    def with_micro(self, size: int) -> "BatchSplit":
        """The same batch in the fewest micro-batches of at most `size` samples."""
        passes = math.ceil(self.effective / (self.ranks * size))
        return replace(self, grad_accum=passes, size=size if passes > 1 else None)

    def passes(self, samples: int, rank: int) -> list[range]:
        """The rows of a batch of `samples` that `rank` takes in each pass. All ranks get as many, so some are empty."""
        if self.size:
            parts = cut(range(samples), self.size)
            return (parts + [range(0)] * (-len(parts) % self.ranks))[rank :: self.ranks]
        count = self.grad_accum if samples >= self.effective else math.ceil(samples / self._part)
        return [share(share(range(samples), number, count), rank, self.ranks) for number in range(count)]

    def own_passes(self, samples: int) -> list[range]:
        """The same for a rank that reads `samples` of its own, and knows nothing of the others'."""
        parts = cut(range(samples), math.ceil(self._part / self.ranks))
        return parts + [range(0)] * (self.grad_accum - len(parts))

    @property
    def _part(self) -> int:
        return math.ceil(self.effective / self.grad_accum)


def share(rows: range, number: int, count: int) -> range:
    """The `number`-th of `count` contiguous parts, which differ in size by one at most."""
    size, extra = divmod(len(rows), count)
    return rows[number * size + min(number, extra) : (number + 1) * size + min(number + 1, extra)]


def cut(rows: range, size: int) -> list[range]:
    """The fewest even parts of at most `size`."""
    count = math.ceil(len(rows) / size)
    return [share(rows, number, count) for number in range(count)]


def split_batch(effective: int | None, micro: int | None, grad_accum: int | None, ranks: int) -> BatchSplit:
    """Takes the three keys of `train`, any of which may be unset. Fewer micro-batches than ranks are cut finer."""
    if effective is None:
        assert micro is not None
        return BatchSplit(micro * ranks * (grad_accum or 1), ranks, grad_accum or 1, True, micro)
    if micro and grad_accum and (product := micro * ranks * grad_accum) != effective:
        raise UsageError(
            f"train.batch_size={micro} × {ranks} rank(s) × train.grad_accum={grad_accum} is {product}, "
            f"but train.effective_batch_size={effective}. Leave out train.grad_accum: it is derived."
        )
    if grad_accum and grad_accum > effective:
        raise UsageError(f"train.grad_accum={grad_accum} is more than the {effective} samples of a batch. Lower it.")
    if micro and (count := math.ceil(effective / micro)) >= ranks:
        return BatchSplit(effective, ranks, math.ceil(count / ranks), size=micro)
    return BatchSplit(effective, ranks, grad_accum or 1)

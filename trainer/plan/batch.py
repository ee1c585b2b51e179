"""How the effective batch is split over ranks and micro-batches."""

import math
from dataclasses import dataclass, replace

from trainer.errors import UsageError


@dataclass(frozen=True)
class BatchSplit:
    """The `effective` batch is shared out over `ranks`, and each cuts its share into `grad_accum` micro-batches."""

    effective: int
    ranks: int
    grad_accum: int
    depends_on_ranks: bool = False

    @property
    def micro(self) -> int:
        """The most samples in one micro-batch."""
        return math.ceil(self.effective / (self.ranks * self.grad_accum))

    def with_micro(self, size: int) -> "BatchSplit":
        """The same batch in the fewest micro-batches of at most `size` samples."""
        return replace(self, grad_accum=math.ceil(self.effective / (self.ranks * size)))

    def grad_accum_for(self, samples: int) -> int:
        """The micro-batches a rank makes of a batch of `samples`. An epoch's short last batch takes the fewest."""
        return self.grad_accum if samples >= self.effective else math.ceil(samples / (self.ranks * self.micro))


def split_batch(effective: int | None, micro: int | None, grad_accum: int | None, ranks: int) -> BatchSplit:
    """Takes the three keys of `train`, any of which may be unset."""
    if effective is None:
        assert micro is not None
        return BatchSplit(micro * ranks * (grad_accum or 1), ranks, grad_accum or 1, depends_on_ranks=True)
    if micro and grad_accum and (product := micro * ranks * grad_accum) != effective:
        raise UsageError(
            f"train.batch_size={micro} × {ranks} rank(s) × train.grad_accum={grad_accum} is {product}, "
            f"but train.effective_batch_size={effective}. Leave out train.grad_accum: it is derived."
        )
    share = math.ceil(effective / ranks)
    if grad_accum and grad_accum > share:
        raise UsageError(f"train.grad_accum={grad_accum} is more than the {share} samples that a rank has. Lower it.")
    return BatchSplit(effective, ranks, grad_accum or math.ceil(share / (micro or share)))

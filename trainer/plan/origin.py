"""Where a run's present batch size or data began. That is the start, unless it has branched with other ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    step: int = 0
    position: int = 0
    samples: int = 0  # numbered before it, by skipped updates too
    tokens: float = 0  # trained on before it
    epoch: int = 0  # of the present data
    offset: int = 0  # the samples of that epoch before it
    epochs: float = 0  # the two as one number
    mixed_from: int = 0  # the number of the sample from which a mixture has had its present weights
    drawn: Mapping[str, int] = field(default_factory=dict)  # from each of its sources before that sample

    def first_sample(self, position: int, batch_size: int) -> int:
        """The number in the run of the first sample of that batch."""
        return self.samples + (position - self.position) * batch_size

    def place(self, position: int, batch_size: int, samples: int, drop_last: bool) -> tuple[int, int]:
        """The epoch of that batch, and the samples of that epoch before it."""
        rounded, later = math.floor if drop_last else math.ceil, position - self.position
        if later < (rest := rounded((samples - self.offset) / batch_size)):
            return self.epoch, self.offset + later * batch_size
        epochs, batches = divmod(later - rest, rounded(samples / batch_size))
        return self.epoch + 1 + epochs, batches * batch_size

    def epochs_at(self, position: int, steps_per_epoch: int) -> float:
        return self.epochs + (position - self.position) / steps_per_epoch

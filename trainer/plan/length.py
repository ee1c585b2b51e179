"""How many updates make an epoch, and a run."""

import math

from trainer.errors import UsageError


def epoch_length(samples: int, batch_size: int, drop_last: bool) -> int:
    updates = samples // batch_size if drop_last else math.ceil(samples / batch_size)
    if updates == 0:
        raise UsageError(
            f"The training data has {samples} samples, fewer than one batch of {batch_size}. "
            "Lower train.effective_batch_size, set train.drop_last=false, or use more data."
        )
    return updates


def run_length(max_steps: int | None, max_epochs: float | None, steps_per_epoch: int | None) -> int:
    """`steps_per_epoch` is None for a stream."""
    if max_steps is not None:
        return max_steps
    if steps_per_epoch is None or max_epochs is None:
        raise UsageError("A stream has no length, so train.max_epochs cannot work. Set train.max_steps.")
    return max(1, math.floor(max_epochs * steps_per_epoch + 1e-9))

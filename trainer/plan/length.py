"""How many updates make an epoch, and a run."""

import math

from trainer.config.schema import BaseTrain, Train
from trainer.errors import UsageError
from trainer.plan.origin import Origin


def epoch_length(samples: int, batch_size: int, drop_last: bool) -> int:
    updates = samples // batch_size if drop_last else math.ceil(samples / batch_size)
    if updates == 0:
        raise UsageError(
            f"The training data has {samples} samples, fewer than one batch of {batch_size}. "
            "Lower train.effective_batch_size, set train.drop_last=false, or use more data."
        )
    return updates


def run_length(
    train: Train | BaseTrain, steps_per_epoch: int | None, tokens_per_update: float | None, origin: Origin
) -> int:
    """`steps_per_epoch` is None for a stream."""
    if train.max_steps is not None:
        return train.max_steps
    if train.max_tokens is not None:
        if not tokens_per_update:
            raise UsageError(
                "train.max_tokens needs to know the tokens of a sample, which this data does not say. "
                "Give the training set an attribute block_size, or set train.max_steps."
            )
        return origin.step + math.ceil((train.max_tokens - origin.tokens) / tokens_per_update)
    if steps_per_epoch is None or train.max_epochs is None:
        raise UsageError("A stream has no length, so train.max_epochs cannot work. Set train.max_steps.")
    return max(1, origin.step + math.floor((train.max_epochs - origin.epochs) * steps_per_epoch + 1e-9))

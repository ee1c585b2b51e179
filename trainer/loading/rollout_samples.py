"""The samples that a task's `rollout` has made, and which of them an update takes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainer.loading.loader import Collate
from trainer.loading.order import MicroBatch, Passes, permute
from trainer.loading.seeding import derive
from trainer.plan.batch import BatchSplit


class RolloutSamples:
    """Every rank holds all the samples of one rollout, on the host."""

    def __init__(self, samples: Sequence[Any], collate: Collate | None) -> None:
        self.samples, self._collate = list(samples), collate

    def batch(self, indices: np.ndarray) -> Any:
        """A copy, since a task may change its batch and the samples are used again."""
        chosen = [self.samples[index] for index in indices.tolist()]
        return stack(chosen) if self._collate is None else self._collate(copy.deepcopy(chosen))

    def passes(self, number: int, key: int, split: BatchSplit, rank: int, first_id: int) -> Passes:
        """This rank's micro-batches of the rollout's update `number`. Each time through, the samples are reshuffled."""
        if not (size := len(self.samples)):
            return [None]
        rounds, places = np.divmod(number * split.effective + np.arange(split.effective), size)
        indices = np.concatenate([permute(places[rounds == n], size, derive(key, int(n))) for n in np.unique(rounds)])
        return [
            MicroBatch(self.batch(indices[rows.start : rows.stop]), first_id + np.array(rows)) if rows else None
            for rows in split.passes(split.effective, rank)
        ]


def stack(samples: list[Any]) -> Any:
    """As torch's `default_collate`, but what has unequal lengths stays a list with one item for each sample."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {name: stack([sample[name] for sample in samples]) for name in first}
    if isinstance(first, tuple):
        parts = [stack(list(column)) for column in zip(*samples, strict=True)]
        return getattr(first, "_make", tuple)(parts)
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biuf":
        is_even = all(np.shape(sample) == first.shape for sample in samples)
        return torch.from_numpy(np.stack(samples)) if is_even else list(map(torch.tensor, samples))
    if isinstance(first, Tensor) and any(sample.shape != first.shape for sample in samples):
        return [sample.clone() for sample in samples]
    return default_collate(samples) if isinstance(first, Tensor | int | float) else copy.deepcopy(samples)

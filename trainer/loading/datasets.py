"""What a data option with a `_target_` hands to the engine, and two kinds of data set that it reads faster."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from trainer.loading.mixture_order import Share


class PackedRows(NamedTuple):
    """Rows of tokens that run across documents, none of which may attend to an earlier one. All are (B, T)."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor  # 0 where a row or a document starts


class Documents(NamedTuple):
    """Where the rows lie that have been joined into one."""

    lengths: np.ndarray  # on the host. Empty rows follow the real ones, so that its size stays the same
    starts: Tensor  # int32: 0, and where each ends
    longest: int  # no row is longer

    @classmethod
    def of(cls, lengths: Sequence[int], slots: int, longest: int) -> "Documents":
        padded = np.pad(lengths, (1, slots - len(lengths)))
        return cls(padded[1:], torch.from_numpy(padded.cumsum(dtype=np.int32)), longest)


class JoinedRows(NamedTuple):
    """Rows of tokens end to end, none of which may attend to an earlier one. The tensors are (1, N)."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor  # 0 where a row starts
    documents: Documents


class PaddedRows(NamedTuple):
    """Rows of tokens for a causal model, padded at their ends. Both are (B, T)."""

    inputs: Tensor
    targets: Tensor

    def widened(self, multiple: int, limit: int) -> "PaddedRows":
        length = self.inputs.shape[1]
        more = max(0, min(length + -length % multiple, limit) - length)
        return PaddedRows(F.pad(self.inputs, (0, more)), F.pad(self.targets, (0, more), value=-100))

    def joined(self, limit: int | None) -> JoinedRows:
        """Each row up to its last target. Fillers of at most a sixteenth, or 7 tokens, leave few total lengths."""
        inputs, targets = self.inputs.numpy(), self.targets.numpy()
        is_kept = np.maximum.accumulate((targets != -100)[:, ::-1], 1)[:, ::-1]  # (B, T)
        lengths = [length for length in is_kept.sum(1).tolist() if length]
        multiple = max(8, 2 ** (sum(lengths).bit_length() - 5))
        more = -sum(lengths) % multiple if lengths else multiple
        width = inputs.shape[1]  # no row of fillers is longer, as the model may have no later positions
        lengths += [min(width, more - start) for start in range(0, more, width)]
        tokens, labels, positions = (
            torch.from_numpy(values)[None]
            for values in (
                np.pad(inputs[is_kept], (0, more)),
                np.pad(targets[is_kept], (0, more), constant_values=-100),
                np.concatenate(list(map(np.arange, lengths))),
            )
        )
        slots, longest = max(len(lengths), 2 * len(inputs)), max(limit or 0, 2 ** (width - 1).bit_length())
        return JoinedRows(tokens, labels, positions, Documents.of(lengths, slots, longest))


class Normalisation(NamedTuple):
    """Turns images of bytes into `(bytes / divisor × factor − mean) / std`. Each is exact where it is 1."""

    terms: Tensor  # (4, C, 1, 1), in that order

    def of(self, pixels: Tensor) -> Tensor:
        divisor, factor, mean, std = self.terms
        return pixels.div(divisor).mul_(factor).sub_(mean).div_(std)  # (..., C, H, W)


class Deferred(list[Any]):
    """A batch of (images, targets) whose images are still bytes, a quarter of what its floats would be to copy."""

    normalisation: Normalisation

    @staticmethod
    def finished(batch: Any) -> Any:
        """Returns any batch as a task is to see it."""
        return [batch.normalisation.of(batch[0]), batch[1]] if isinstance(batch, Deferred) else batch


class BatchedDataset(Dataset[tuple[Tensor, ...]]):
    """A data set that makes a whole batch at once, with no collation."""

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, ...]:
        """Inputs and targets for int64 `indices`, of shape (B,).

        `seeds` holds one well-mixed uint64 per sample. A sample's augmentation depends on its own seed
        alone, so that it is the same however the batch is split over micro-batches and ranks.
        """
        raise NotImplementedError

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        batch = self.batch(np.array([index]), np.zeros(1, np.uint64))
        return (PackedRows._make if isinstance(batch, PackedRows) else tuple)(part[0] for part in batch)


class RaggedDataset(Dataset[Any]):
    """A data set whose samples are padded to the longest of their micro-batch."""

    def lengths(self, indices: np.ndarray) -> np.ndarray | list[int]:
        """The length of each of those samples."""
        raise NotImplementedError


@dataclass
class Splits:
    """A training and a validation set, with what is known of them."""

    train: Any
    val: Any = None
    # Model arguments that follow from the data. Text: vocab_size, block_size.
    # Images: num_classes, in_channels, image_size.
    sizes: dict[str, int] = field(default_factory=dict)
    least_sizes: Collection[str] = ()  # those of them that are only the least that the samples need
    # Follows the content and not its path, so that a run resumes on a copy of its data.
    fingerprint: str | None = None
    description: str = ""
    details: list[tuple[str, str]] = field(default_factory=list)  # extra lines of the plan, each with its label
    val_is_test: bool = False
    class_names: list[str] | None = None
    decode: Callable[[Sequence[int]], str] | None = None
    # What using the trained model takes, as plain data that every checkpoint carries.
    inference: dict[str, Any] = field(default_factory=dict)
    # A mixture's extra validation sets, by name, and the parts of `train` with their weights.
    val_sets: dict[str, Any] = field(default_factory=dict)
    shares: list[Share] = field(default_factory=list)
    sources: dict[str, "Splits"] = field(default_factory=dict)  # a mixture's, by name: those that it trains on
    test: Any = None  # unless `data.test` names another
    unfingerprinted: dict[str, Any] = field(default_factory=dict)  # by key, the data sets that `fingerprint` misses
    summary: dict[str, Any] = field(default_factory=dict)  # for summary.json
    libraries: list[str] = field(default_factory=list)  # that have made the data, for their versions

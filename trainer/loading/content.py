"""Keys that stand for what a data set holds, by which two sets can be compared without reading them together."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from trainer.loading.seeding import derive, mix

MOST_KEYS = 2**14
_MOST_BYTES = 2**30  # of tensors in memory that are hashed


class Sketch(NamedTuple):
    """All of a set's keys up to `limit`: its smallest ones, which are a fair sample of it."""

    keys: np.ndarray  # uint64, sorted
    limit: int

    @classmethod
    def of(cls, keys: np.ndarray) -> "Sketch":
        smallest = np.unique(keys)[:MOST_KEYS]
        return cls(smallest, int(smallest[-1]) if len(smallest) == MOST_KEYS else 2**64 - 1)

    def share_in(self, other: "Sketch", unless_in: Iterable["Sketch"] = ()) -> float:
        """The share of this set that the other has too."""
        comparable = self.keys[self.keys <= np.uint64(min(self.limit, other.limit))]
        is_shared = np.isin(comparable, other.keys)
        for excused in unless_in:
            is_shared &= ~np.isin(comparable, excused.keys)
        return float(is_shared.mean()) if len(comparable) else 0.0

    def without(self, other: "Sketch") -> "Sketch":
        return self._replace(keys=np.setdiff1d(self.keys, other.keys))

    def stored(self) -> dict[str, Any]:
        return {"keys": torch.from_numpy(self.keys.view(np.int64).copy()), "limit": str(self.limit)}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Sketch":
        return cls(stored["keys"].numpy().view(np.uint64).copy(), int(stored["limit"]))


def sketch_of(dataset: Any) -> Sketch | None:
    """None for a data set whose content cannot be had without reading it sample by sample."""
    if hasattr(dataset, "content_sketch"):
        return dataset.content_sketch()
    return None if (keys := _sample_keys(dataset)) is None else Sketch.of(keys)


def _sample_keys(dataset: Any) -> np.ndarray | None:
    if hasattr(dataset, "content_keys"):
        return dataset.content_keys()
    if type(dataset) is Subset:
        return None if (keys := _sample_keys(dataset.dataset)) is None else keys[np.asarray(dataset.indices)]
    if type(dataset) is ConcatDataset:
        parts = [keys for keys in map(_sample_keys, dataset.datasets) if keys is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    is_small = type(dataset) is TensorDataset and sum(t.numel() * t.itemsize for t in dataset.tensors) < _MOST_BYTES
    if not is_small or any(t.layout != torch.strided for t in dataset.tensors):
        return None
    columns = (
        t.detach().cpu().reshape(len(t), -1).clone(memory_format=torch.contiguous_format) for t in dataset.tensors
    )
    return row_keys(
        torch.cat([column.view(-1).view(torch.uint8).view(len(column), -1) for column in columns], 1).numpy()
    )


def row_keys(rows: np.ndarray) -> np.ndarray:
    """A key for each row of an array (N, ...) of whole numbers."""
    rows = rows.reshape(len(rows), -1)
    weights = mix(np.arange(rows.shape[1]), derive("content")) | np.uint64(1)
    parts = np.array_split(rows, rows.size // 2**22 + 1)
    return mix(np.concatenate([part.astype(np.uint64) @ weights for part in parts]), 0)


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")

"""Reads a map-style data set: this rank's micro-batches of each update, and its part of the validation set."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from trainer.loading.datasets import BatchedDataset, Deferred, Normalisation, RaggedDataset
from trainer.loading.generators import OwnGenerator, own_generators
from trainer.loading.order import AnyOrder, MicroBatch, Passes
from trainer.loading.seeding import GENERATORS, derive, mix
from trainer.loading.workers import awaiting_worker_death, worker_options
from trainer.plan.batch import BatchSplit, cut
from trainer.plan.origin import Origin
from trainer.torch_internals import stop_loader_workers

Collate = Callable[[list[Any]], Any]
# Makes a micro-batch from: a reader of any rows of the effective batch, its own rows, the batch's size and position.
Take = Callable[[Callable[[np.ndarray], Any], range, int, int], Any]


def take_own_rows(read: Callable[[np.ndarray], Any], rows: range, size: int, position: int) -> Any:
    return read(np.arange(rows.start, rows.stop))


class Reader:
    """Makes batches in which each sample's randomness comes from its own seed."""

    def __init__(self, dataset: Any, collate: Collate | None, key: str = "") -> None:
        """`key` is where the data set stands in the config."""
        self.dataset, self.collate, self._key = dataset, collate, key
        self.own_generators: list[OwnGenerator] | None = None  # found after the first read, which may make them
        self._seeded: list[Any] = []
        self._unseeded: list[Any] = list(GENERATORS)

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Any:
        if isinstance(self.dataset, BatchedDataset) and self.collate is None:
            return self.dataset.batch(indices, seeds)
        if type(self.dataset) is TensorDataset and self.collate is None:
            rows = torch.from_numpy(indices)
            return [tensor[rows] for tensor in self.dataset.tensors]
        # Seeding per sample can cost more than a small sample does, so a generator is seeded only once it
        # has been seen to move. That batch is read again, which gives what seeding all along would have.
        while True:
            before = [generator.state() for generator in self._unseeded]
            batch = (self.collate or default_collate)(self._samples(indices, seeds))
            moved = [one for one, state in zip(self._unseeded, before, strict=True) if one.state() != state]
            if is_first := self.own_generators is None:
                self.own_generators = own_generators([self.dataset, self.collate], self._key)
                self._unseeded += self.own_generators
            if not (moved or (is_first and self.own_generators)):
                return batch
            self._seeded += moved
            self._unseeded = [one for one in self._unseeded if one not in moved]

    def _samples(self, indices: np.ndarray, seeds: np.ndarray) -> list[Any]:
        """The collate function goes on from the last sample's seed, so its draws belong to the micro-batch."""
        if isinstance(self.dataset, BatchedDataset):
            self._seed(int(seeds[-1]))
            batch = self.dataset.batch(indices, seeds)
            return list(map(getattr(batch, "_make", tuple), zip(*batch, strict=True)))
        if not self._seeded:
            read_many = getattr(self.dataset, "__getitems__", None)
            return read_many(indices.tolist()) if read_many else [self.dataset[index] for index in indices.tolist()]
        samples = []
        for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
            self._seed(seed)
            samples.append(self.dataset[index])
        return samples

    def _seed(self, seed: int) -> None:
        for generator in self._seeded:
            generator.seed(seed)

    def in_bytes(self) -> "Reader":
        """A reader of samples whose images are still bytes, if the data set offers that, or else this one."""
        offer = self.dataset.as_bytes() if self.collate is None and hasattr(self.dataset, "as_bytes") else None
        return self if offer is None else BytesReader(offer[0], offer[1], self._key)

    def fixed(self, indices: np.ndarray) -> Any:
        """Returns a batch that is the same whatever the run's seed."""
        return self.read(indices, mix(indices, derive("fixed")))


class BytesReader(Reader):
    """Reads images as bytes, for the device to normalise."""

    def __init__(self, dataset: Any, normalisation: Normalisation, key: str) -> None:
        super().__init__(dataset, None, key)
        self._normalisation = normalisation

    def read(self, indices: np.ndarray, seeds: np.ndarray) -> Deferred:
        batch = Deferred(super().read(indices, seeds))
        batch.normalisation = self._normalisation
        return batch


class _Updates(Dataset[Any]):
    def __init__(
        self, reader: Reader, order: AnyOrder, batch: BatchSplit, rank: int, take: Take, origin: Origin
    ) -> None:
        self.origin = origin
        self.reader, self.order, self.batch, self.rank, self.take = reader, order, batch, rank, take

    def __getitem__(self, position: int) -> Passes:
        indices, seeds = self.order.batch(position)
        passes, first = (
            self.batch.passes(len(indices), self.rank),
            self.origin.first_sample(position, self.batch.effective),
        )
        order = np.arange(len(indices))
        is_split = len(indices) > self.batch.size if self.batch.size else passes[1:] or self.batch.ranks > 1
        if isinstance(self.reader.dataset, RaggedDataset) and is_split:  # like lengths need less padding
            order = np.argsort(-np.asarray(self.reader.dataset.lengths(indices), np.int64), kind="stable")
            indices, seeds = indices[order], seeds[order]

        def read(rows: np.ndarray) -> Any:
            return self.reader.read(indices[rows], seeds[rows])

        return [
            MicroBatch(self.take(read, rows, len(indices), position), first + order[rows.start : rows.stop])
            if rows
            else None
            for rows in passes
        ]


class _Fixed(Dataset[Any]):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def __getitem__(self, parts: list[np.ndarray]) -> list[MicroBatch]:
        return [MicroBatch(self.reader.fixed(indices), indices) for indices in parts]


def training_batches(
    reader: Reader,
    order: AnyOrder,
    position: int,
    batch: BatchSplit,
    rank: int,
    take: Take = take_own_rows,
    origin: Origin | None = None,
    **workers: Any,
) -> Iterator[Passes]:
    """Yields this rank's micro-batches of each update from `position` on."""
    return _load(_Updates(reader, order, batch, rank, take, origin or Origin()), itertools.count(position), **workers)


def validation_groups(
    reader: Reader, group_size: int, micro: int, max_samples: int | None, rank: int, ranks: int, **workers: Any
) -> Iterator[list[MicroBatch]]:
    """Yields this rank's groups of samples, each in micro-batches. The ranks take the groups in turn."""
    total = len(reader.dataset)
    chosen = min(total, max_samples or total)
    starts = range(rank * group_size, chosen, ranks * group_size)
    groups = (cut(range(start, min(start + group_size, chosen)), micro) for start in starts)
    # Evenly spaced, because the first samples of a sorted data set are all of one class.
    return _load(_Fixed(reader), ([np.array(rows) * total // chosen for rows in group] for group in groups), **workers)


def _load(dataset: Dataset[Any], keys: Iterable[Any], workers: int, pin: bool) -> Iterator[Any]:
    if workers == 0:
        yield from (dataset[key] for key in keys)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        batches = iter(DataLoader(dataset, sampler=keys, **worker_options(workers, pin)))
    try:
        with awaiting_worker_death(workers):
            yield from batches
    finally:
        stop_loader_workers(batches)

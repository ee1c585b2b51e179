"""A shuffled stream that resumes exactly.

The shuffle buffer of `datasets` is lost on a resume. Here the rows are shuffled a block at a time, so that the state is
a few numbers, and a resume reads one block again.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from trainer.data.hf.loading import Table
from trainer.data.rows import Row
from trainer.loading.datasets import Splits
from trainer.loading.inspect import digest
from trainer.loading.order import permute
from trainer.loading.seeding import derive

_FINGERPRINT_ROWS = 64


class _Place(NamedTuple):
    shard: int = 0  # where the block starts: in which of this reader's shards, and after how many of its rows
    row: int = 0
    taken: int = 0  # of the block's samples


class RowStream(IterableDataset[Any]):
    """`prepare` turns a block of rows into items, and `finish` one item into a sample, when its turn has come.

    Without a `seed` nothing is shuffled. A loader's workers share the shards out.
    """

    def __init__(
        self,
        table: Table,
        prepare: Callable[[list[Row]], list[Any]],
        finish: Callable[[Any], Any],
        block_rows: int,
        seed: int | None,
    ) -> None:
        self._table, self._prepare, self._finish = table, prepare, finish
        self._block_rows, self._seed, self._epoch = block_rows, seed, 0
        self._place = self._start = _Place()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, int]:
        return self._place._asdict()

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._start = _Place(**state)

    def __iter__(self) -> Iterator[Any]:
        self._place, self._start = self._start, _Place()
        return self._samples()

    def _samples(self) -> Iterator[Any]:
        shards, skipped = self._shuffled(self._table.shards, "shards"), self._place.taken
        if worker := get_worker_info():
            shards = shards[worker.id :: worker.num_workers]
        rows = self._rows(shards, self._place)
        while block := list(itertools.islice(rows, self._block_rows)):
            (shard, row), items = block[0][0], self._prepare([row for _, row in block])
            order = self._shuffled(len(items), shards[shard], row)
            for taken, index in enumerate(order[skipped:], skipped + 1):
                self._place = _Place(shard, row, taken)
                yield self._finish(items[index])
            skipped = 0
        self._place = _Place()

    def _rows(self, shards: list[int], start: _Place) -> Iterator[tuple[tuple[int, int], Row]]:
        for shard in range(start.shard, len(shards)):
            numbered: Iterable[tuple[int, Row]] = enumerate(self._table.shard(shards[shard]).rows())
            for number, row in itertools.islice(numbered, start.row if shard == start.shard else 0, None):
                yield (shard, number), row

    def _shuffled(self, count: int, *what: object) -> list[int]:
        order = np.arange(count)
        return (order if self._seed is None else permute(order, count, derive(self._seed, self._epoch, *what))).tolist()


class Streaming(NamedTuple):
    """How a run's streams are shuffled. Without a `seed`, the one stream is an extra set."""

    block_rows: int
    seed: int | None

    def splits(
        self,
        tables: list[Table],
        prepare: Callable[[list[Row]], list[Any]],
        finishes: Sequence[Callable[[Any], Any]],
        meaning: object,
    ) -> Splits:
        """`tables` and `finishes` are for training and validation. `meaning` is that of the token ids or labels."""
        train, *val = (
            RowStream(table, prepare, finish, self.block_rows, seed)
            for table, finish, seed in zip(tables, finishes, (self.seed, None), strict=False)
        )
        if self.seed is None:
            return Splits(None, test=train)
        table = tables[0]
        first = [row.fields for row in itertools.islice(table.rows(), _FINGERPRINT_ROWS)]
        for fields in first:  # an image's path changes when the data moves
            for image in (value for value in fields.values() if isinstance(value, dict) and value.get("path")):
                image["path"] = Path(image["path"]).name
        return Splits(
            train,
            val[0] if val else None,
            unfingerprinted={"data.val": val[0]} if val else {},
            fingerprint=f"{table.dataset.num_shards} shard(s), {digest([meaning, first])}",
            description=f"{table.name}: a stream of {table.shards} shard(s), shuffled in blocks of {self.block_rows:,}",
        )

"""Calls `datasets.load_dataset`, and reads its splits as rows that know where they stand."""

import contextlib
import glob
import itertools
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.data.decoding import Advance
from trainer.data.rows import Row, has_rows
from trainer.data.text.files import find_files
from trainer.errors import UsageError, import_extra

_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
_ROWS_AT_ONCE = 64
_MOST_SHARDS = 256  # in a folder of images, every file would be one


@dataclass(frozen=True)
class Table:
    """One split: a `Dataset` or an `IterableDataset` of `datasets`. `name` starts a message about it."""

    dataset: Any
    name: str

    @property
    def files(self) -> list[Path]:
        """Where `datasets` keeps the rows. It writes others when their source changes."""
        return [Path(file["filename"]) for file in self.dataset.cache_files]

    @property
    def identity(self) -> list[str]:
        """Differs between splits, between their slices, and with the options of their reader."""
        return [self.name, *map(str, self.files)]

    def fields(self) -> Mapping[str, Any]:
        """Each field's name, with its type if that is known: a stream of JSON or CSV states none."""
        first = next(self.rows(), None) if not self.dataset.features else None
        return dict.fromkeys(first.fields) if first else self.dataset.features or {}

    def only(self, fields: Collection[str]) -> "Table":
        """Without the other fields, which may be costly to decode."""
        kept = [field for field in self.dataset.features or () if field in fields]
        return replace(self, dataset=self.dataset.select_columns(kept)) if kept else self

    @property
    def shards(self) -> int:
        return min(self.dataset.num_shards, _MOST_SHARDS)

    def shard(self, index: int) -> "Table":
        if self.shards == 1:
            return self
        return Table(self.dataset.shard(self.shards, index, contiguous=False), f"{self.name}, shard {index + 1}")

    def row(self, index: int) -> Row:
        return Row(self.dataset[index], f"{self.name}, row {index + 1}")

    def rows(self, advance: Advance | None = None) -> Iterator[Row]:
        """`advance` is told of the progress, in bytes of `files`."""
        numbers, size = itertools.count(1), sum(file.stat().st_size for file in self.files) if advance else 0
        with _explained(self.name):
            for columns in self.dataset.iter(_ROWS_AT_ONCE):  # unlike `__iter__`, it is the same in a loader's worker
                for values in zip(*columns.values(), strict=True):
                    yield Row(dict(zip(columns, values, strict=True)), f"{self.name}, row {next(numbers)}")
                if advance:
                    advance(size * _ROWS_AT_ONCE // len(self.dataset))


def load_tables(
    path: str, val_path: str | None, split: str, val_split: str | None, options: dict[str, Any]
) -> tuple[Table, Table | None]:
    """Returns the training split, and the validation split if there is one. `options` go to `load_dataset`."""
    splits = _load(path, "path", None, options)

    def table(name: str) -> Table:  # a name such as train[:10%] is for `datasets` to read
        return Table(splits[name] if name in splits else _load(path, "path", name, options), f"{path}, {name}")

    for key, name in (("split", split), ("val_split", None if val_path else val_split)):
        if name is not None and name.partition("[")[0].partition("+")[0] not in splits:
            raise UsageError(f"data.{key}={name} is no split of {path}, which has {', '.join(splits)}. Choose one.")
    if val_path is not None:
        held_out = _load(val_path, "val_path", val_split or "train", options | {"data_files": None})
        return table(split), Table(held_out, val_path)
    if val_split is None:
        val_split = next((name for name in _VALIDATION_SPLITS if name in splits and name not in split), None)
    return table(split), None if val_split is None else table(val_split)


def _load(path: str, key: str, split: str | None, options: dict[str, Any]) -> Any:
    # Otherwise it reports each use of a format to its makers' server, for local files too.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    datasets = import_extra("datasets", "datasets", "data=hf_dataset")
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    source, local = path, Path(path).expanduser().absolute()
    if (local / "dataset_dict.json").is_file() or (local / "state.json").is_file():
        with _explained(f"data.{key}={path}"):
            return _saved_to_disk(datasets.load_from_disk(str(local)), split, options["streaming"])
    is_meant_as_file = path.startswith(("/", ".", "~")) or glob.has_magic(path) or has_rows(local)
    if local.is_dir():
        source = str(local)
    elif local.is_file() or is_meant_as_file:
        files = find_files(local, f"data.{key}")
        source = str(files[0].parent)  # given a folder, it tells the format from the suffixes
        options = options | {"data_files": [glob.escape(str(file)) for file in files]}
    with _explained(f"data.{key}={path}"):
        return datasets.load_dataset(source, split=split, **options)


def _saved_to_disk(saved: Any, split: str | None, streaming: bool) -> Any:
    """`load_dataset` does not read what `save_to_disk` writes."""
    splits = saved if isinstance(saved, dict) else {"train": saved}
    splits = {name: dataset.to_iterable_dataset() if streaming else dataset for name, dataset in splits.items()}
    if split is not None and split not in splits:
        raise ValueError(f"a folder of save_to_disk is read by whole splits, and it has {', '.join(splits)}")
    return splits if split is None else splits[split]


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` passes on those of pyarrow, pandas, fsspec and the network
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise UsageError(
            f"datasets cannot read {source} ({cause or type(error).__name__}). Correct the name or the files, "
            "or give its reader what it needs in data.options."
        ) from None

"""Calls `datasets.load_dataset`, and reads its splits as rows that know where they stand."""

import contextlib
import glob
import itertools
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.data.decoding import Advance
from trainer.data.rows import Row, has_rows, read_rows
from trainer.data.text.files import ask_about_names, find_files, training_files
from trainer.data.text.token_cache import prepared
from trainer.errors import UsageError, import_extra

_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
_NOT_FOR_A_BUILDER = ("streaming", "num_proc", "keep_in_memory", "verification_mode", "save_infos")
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
        # What `datasets` keeps as JSON has only the nulls that were written.
        pads = bool(self.dataset.features) and "Json" not in repr(self.dataset.features)
        with _explained(self.name):
            for columns in self.dataset.iter(_ROWS_AT_ONCE):  # unlike `__iter__`, it is the same in a loader's worker
                for values in zip(*columns.values(), strict=True):
                    yield Row(dict(zip(columns, values, strict=True)), f"{self.name}, row {next(numbers)}", pads)
                if advance:
                    advance(size * _ROWS_AT_ONCE // len(self.dataset))


@dataclass(frozen=True)
class Source:
    """How the option reads its paths. `options` go to `load_dataset`; `wanted` are the fields of text and chat."""

    options: dict[str, Any]
    wanted: tuple[str, ...]
    reads_csv_as_typed: bool

    def splits(
        self, path: str, split: str, val_path: str | None, val_split: str | None, held_out: list[Any], all_files: bool
    ) -> tuple[Table, Table | None]:
        """Returns the training split, without the files of the `held_out` paths, and any validation split."""
        load = partial(
            self._load, path, "path", list_files=lambda local: training_files(local, val_path, held_out, all_files)
        )
        splits = load(None)

        def table(name: str) -> Table:  # a name such as train[:10%] is for `datasets` to read
            return Table(splits[name] if name in splits else load(name), f"{path}, {name}")

        for key, name in (("split", split), ("val_split", None if val_path else val_split)):
            if name is not None and name.partition("[")[0].partition("+")[0] not in splits:
                raise UsageError(f"data.{key}={name} is no split of {path}, which has {', '.join(splits)}. Choose one.")
        if _same_path(path, held_out) and not splits.keys() & {"test", *_VALIDATION_SPLITS}:
            raise UsageError(
                f"{path} is also a validation or test set, and has no such split. Give that set other data."
            )
        self._refuse_held_out_files(path, split, [val_path, *held_out], all_files)
        if val_path is not None:
            other = replace(self, options=self.options | {"data_files": None})
            return table(split), Table(other._load(val_path, "val_path", val_split or "train"), val_path)
        if val_split is None:
            val_split = next((name for name in _VALIDATION_SPLITS if name in splits and name not in split), None)
        # Two slices of one split are the user's to keep apart.
        if val_split and any(one == other.partition("[")[0] for one, other in ((split, val_split), (val_split, split))):
            raise UsageError(f"data.val_split={val_split} overlaps data.split={split}. Give two splits, or two slices.")
        return table(split), None if val_split is None else table(val_split)

    def whole(self, path: str, split: str | None) -> Table:
        """An extra set: that split, or else the test split, the validation split or the only one."""
        splits = self._load(path, "path", None)
        split = split or next((name for name in ("test", *_VALIDATION_SPLITS) if name in splits), next(iter(splits)))
        return Table(splits[split] if split in splits else self._load(path, "path", split), f"{path}, {split}")

    def _refuse_held_out_files(self, path: str, split: str, held_out: list[Any], all_files: bool) -> None:
        """In a folder, and with `data_files`, it is `datasets` that says which files a split has."""
        local, others = Path(path).expanduser().absolute(), [Path(str(other)) for other in held_out if other]
        if not (local.is_dir() or self.options["data_files"]) or _is_saved_to_disk(local):
            return
        # The folder itself may be an extra set, which is then another of its splits.
        others = [other for other in others if other != local and (other.exists() or glob.has_magic(str(other)))]
        taken = {file.resolve() for other in others for file in find_files(other, "the held-out path")}
        by_split = self._builder(str(local) if local.is_dir() else path, self.options).config.data_files or {}
        files = list(map(Path, by_split.get(split.partition("[")[0], ())))
        for file in files:
            if file.resolve() in taken:
                raise UsageError(
                    f"{file} is held out, and also in the split {split} of {path}. Name its files by a glob."
                )
        # A class of images may have any name, and `data_files` are the user's own choice.
        tables = [file for file in files if has_rows(file) or file.suffix == ".txt"]
        if tables and not (all_files or self.options["data_files"]):
            ask_about_names(path, tables)

    def _load(self, path: str, key: str, split: str | None, list_files: Any = None) -> Any:
        # Otherwise it reports each use of a format to its makers' server, for local files too.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        datasets = import_extra("datasets", "datasets", "data=hf_dataset")
        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        source, local, options = path, Path(path).expanduser().absolute(), self.options
        if _is_saved_to_disk(local):
            with _explained(f"data.{key}={path}"):
                return _saved_to_disk(datasets.load_from_disk(str(local)), split, options["streaming"])
        is_meant_as_file = path.startswith(("/", ".", "~")) or glob.has_magic(path) or has_rows(local)
        if local.is_dir():
            source = str(local)
        elif local.is_file() or is_meant_as_file:
            files = list_files(local) if list_files else find_files(local, f"data.{key}")
            source = str(files[0].parent)  # given a folder, it tells the format from the suffixes
            options = options | {"data_files": [glob.escape(str(file)) for file in files]}
        with _explained(f"data.{key}={path}"):
            if self.reads_csv_as_typed and (builder := self._builder(source, options)).name == "csv":
                source, options = self._as_typed(source, options, builder.config.data_files)
            return datasets.load_dataset(source, split=split, **options)

    def _builder(self, source: str, options: Mapping[str, Any]) -> Any:
        import datasets

        takes = {name: value for name, value in options.items() if name not in _NOT_FOR_A_BUILDER}
        return datasets.load_dataset_builder(source, **takes)

    def _as_typed(
        self, source: str, options: dict[str, Any], by_split: Mapping[str, Any]
    ) -> tuple[str, dict[str, Any]]:
        """pandas takes the cells None and NA for nulls. Local tables go through our reader, into JSON Lines."""
        files = {str(split): list(map(Path, names)) for split, names in by_split.items()}
        has_own_options = options.keys() - {"name", "data_files", "streaming"}
        if has_own_options or not all(file.is_file() and has_rows(file) for some in files.values() for file in some):
            return source, {"keep_default_na": False, "na_values": [""], **options}
        copies = {split: [glob.escape(str(self._json_copy(file))) for file in some] for split, some in files.items()}
        return "json", {"data_files": copies, "streaming": options["streaming"]}

    def _json_copy(self, table: Path) -> Path:
        def convert(folder: Path, advance: Advance) -> dict[str, Any]:
            with (folder / "rows.jsonl").open("w") as file:
                file.writelines(json.dumps(row.fields) + "\n" for row in read_rows(table, advance, self.wanted))
            return {}

        return prepared(["table", str(table), *self.wanted], [table], convert).folder.absolute() / "rows.jsonl"


def _same_path(path: str, others: list[Any]) -> bool:
    return Path(path).expanduser().absolute() in [Path(str(other)).expanduser().absolute() for other in others if other]


def _is_saved_to_disk(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file()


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
    except UsageError:
        raise
    except Exception as error:  # `datasets` passes on those of pyarrow, pandas, fsspec and the network
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise UsageError(
            f"datasets cannot read {source} ({cause or type(error).__name__}). Correct the name or the files, "
            "or give its reader what it needs in data.options."
        ) from None

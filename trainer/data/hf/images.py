"""A table's rows as labelled images."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np
from torch import Tensor
from torchvision.transforms import v2

from trainer.data._checks import check
from trainer.data.cache import cached, entry_name
from trainer.data.held_out import draw_held_out
from trainer.data.hf.loading import Table
from trainer.data.hf.stream import Streaming
from trainer.data.images.files import ImageError, load_image
from trainer.data.images.options import draw_by_class, facts, normalisation
from trainer.data.images.transforms import DecodedImages, Pipeline, build_pipelines
from trainer.data.rows import Row
from trainer.errors import RunError, UsageError
from trainer.loading.content import key_of
from trainer.loading.datasets import Splits
from trainer.loading.inspect import digest

_FINGERPRINT_IMAGES = 8


@dataclass(frozen=True)
class _Decoder:
    """Makes a sample of a row. `numbers` has the class number for each value of the label."""

    image_field: str
    label_field: str
    numbers: dict[Any, int]
    max_pixels: int

    def __call__(self, pipeline: Pipeline, row: Row) -> tuple[Tensor, int]:
        try:
            image = load_image(io.BytesIO(self.content(row)), self.max_pixels)
        except ImageError as error:
            raise RunError(f"Cannot use the image in {row.location}: {error}. Repair or remove it.") from None
        return pipeline(image), self.number(row.fields[self.label_field], row.location)

    def content(self, row: Row) -> bytes:
        stored = row.fields[self.image_field] or {}
        if stored.get("bytes") or not stored.get("path"):
            return stored.get("bytes") or b""
        try:
            with fsspec.open(stored["path"], expand=False) as file:
                return file.read()
        except OSError as error:
            raise RunError(f"Cannot read {stored['path']}, the image in {row.location} ({error.strerror}).") from None

    def number(self, label: Any, location: str) -> int:
        if label not in self.numbers:
            raise UsageError(
                f"{location}: the label {label!r} is none of the {len(self.numbers)} training classes. "
                "Correct it, or choose a split with labels."
            )
        return self.numbers[label]


class _Images(DecodedImages):
    def __init__(self, table: Table, rows: np.ndarray, decode: _Decoder, pipeline: Pipeline) -> None:
        self._table, self._rows, self._decode, self.pipeline = table, rows, decode, pipeline

    def __len__(self) -> int:
        return len(self._rows)

    def content_keys(self) -> np.ndarray:
        return _content_keys(self._table, self._decode)[self._rows]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._decode(self.pipeline, self._table.row(int(self._rows[index])))


def _content_keys(table: Table, decoder: _Decoder) -> np.ndarray:
    def fill(folder: Path) -> None:
        np.fromiter((key_of(decoder.content(row)) for row in table.rows()), np.uint64).tofile(folder / "keys.bin")

    name = entry_name([*table.identity, decoder.image_field, len(table.dataset)], table.files)
    return np.fromfile(cached(f"image_keys/{name}", fill) / "keys.bin", np.uint64)


def as_images(tables: list[Table], keys: Mapping[str, Any], val_fraction: float, streaming: Streaming | None) -> Splits:
    """`tables` are the training split and, if there is one, the validation split. `keys` are the option's."""
    image, label = (_field(tables, keys, key) for key in ("image_field", "label_field"))
    tables = [table.only([image, label]) for table in tables]
    tables = [Table(t.dataset.cast_column(image, datasets.Image(decode=False)), t.name) for t in tables]
    names, numbers = _classes(tables, label, streaming is not None)
    if (like := keys["like"]) and "class_names" in like:
        trained = {name: number for number, name in enumerate(like["class_names"])}
        numbers = {value: trained[names[own]] for value, own in numbers.items() if names[own] in trained}
        names = like["class_names"]
    decoder = _Decoder(image, label, numbers, check.whole("max_pixels", keys["max_pixels"]))
    size, statistics = (
        check.whole("image_size", keys["image_size"], 1, 2**14),
        normalisation(keys["mean"], keys["std"], like),
    )
    train_transform, val_transform = keys["train_transform"], keys["val_transform"]
    pipelines = build_pipelines(
        [v2.RandomResizedCrop(size, (0.35, 1)), v2.RandomHorizontalFlip()]
        if train_transform is None
        else train_transform,
        [v2.Resize(size), v2.CenterCrop(size)] if val_transform is None else val_transform,
        size,
        *statistics,
        keys["erase_probability"],
    )
    stated = facts(names, pipelines[0].channels, size, statistics if pipelines[0].normalises else None)
    if streaming:
        decoders = [partial(decoder, pipeline) for pipeline in (pipelines if like is None else pipelines[1:])]
        return Splits(**vars(streaming.splits(tables, list, decoders, names)) | stated)

    labels = [
        np.array([decoder.number(value, f"{t.name}, row {row}") for row, value in enumerate(t.dataset[label][:], 1)])
        for t in tables
    ]
    if like is not None:
        return Splits(None, test=_Images(tables[0], np.arange(len(labels[0])), decoder, pipelines[1]), **stated)
    if keys["_old_split"] or tables[1:]:
        mask = draw_by_class(labels[0], 0 if tables[1:] else val_fraction, keys["split_seed"] or 0)
    else:
        mask = draw_held_out(_content_keys(tables[0], decoder), val_fraction, keys["split_seed"] or 0, labels[0])
    train, val = np.flatnonzero(~mask), np.arange(len(labels[1])) if tables[1:] else np.flatnonzero(mask)
    some = [decoder.content(tables[0].row(int(row))) for row in train[:: -(-len(train) // _FINGERPRINT_IMAGES)]]
    return Splits(
        train=_Images(tables[0], train, decoder, pipelines[0]),
        val=_Images(tables[-1], val, decoder, pipelines[1]) if len(val) else None,
        fingerprint=digest([names, labels, train, some]),
        description=f"{tables[0].name}: {len(train):,} + {len(val):,} held-out images of {len(names)} classes",
        **stated,
    )


def _field(tables: list[Table], keys: Mapping[str, Any], key: str) -> str:
    """The field that `key` names, or else the only one of its type, or the one with the usual name."""
    kind, usual = (datasets.Image, "image") if key == "image_field" else (datasets.ClassLabel, "label")
    typed = [name for name, feature in tables[0].fields().items() if isinstance(feature, kind)]
    field = str(keys[key] or (typed[0] if len(typed) == 1 else usual))
    for table in tables:
        Row(dict(table.fields()), table.name).value(field, f"data.{key}")
    return field


def _classes(tables: list[Table], field: str, is_stream: bool) -> tuple[list[str], dict[Any, int]]:
    """The classes' names, and the class number for each value of the label."""
    names, *others = (getattr(table.fields()[field], "names", None) for table in tables)
    if others and others[0] != names:
        raise UsageError(f"{tables[1].name} has the classes {others[0]}, and training has {names}. Make them the same.")
    if names is not None:
        return names, {number: number for number in range(len(names))}
    if is_stream or not getattr(tables[0].fields()[field], "dtype", "").endswith(("string", "bool", "int64", "int32")):
        raise UsageError(
            f"The field {field!r} of {tables[0].name} is no ClassLabel. Set data.label_field to one that is, or with "
            "data.streaming=false to one of names or whole numbers."
        )
    values = sorted(value for value in tables[0].dataset.unique(field) if value is not None)
    return list(map(str, values)), {value: number for number, value in enumerate(values)}

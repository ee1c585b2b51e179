"""`data=image_folder`: a folder of images for each class."""

import functools
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trainer.data._checks import check
from trainer.data.held_out import draw_held_out
from trainer.data.images.files import ImageError, file_keys, find_damaged, load_image
from trainer.data.images.listing import ImageFile, Listing, list_splits, list_whole
from trainer.data.images.options import draw_by_class, facts, normalisation
from trainer.data.images.transforms import DecodedImages, Pipeline, Transforms, build_pipelines
from trainer.errors import RunError, UsageError, suggest
from trainer.loading.datasets import Splits

_Sample = tuple[ImageFile, int]
_DEFAULT_VAL_FRACTION = 0.1
_MOST_NAMED = 10


def image_folder(
    path: str | None,
    image_size: int,
    train_transform: Transforms,
    val_transform: Transforms,
    mean: Sequence[float] = (0.485, 0.456, 0.406),
    std: Sequence[float] = (0.229, 0.224, 0.225),
    val_fraction: float | None = None,
    split_seed: int = 0,
    check_images: bool = True,
    skip_damaged: bool = False,
    max_pixels: int = 80_000_000,
    train_folder: str | None = None,
    val_folder: str | None = None,
    erase_probability: float | None = None,
    test_path: str | None = None,
    held_out: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
    _old_split: bool = False,
) -> Splits:
    if path is None or not (root := Path(str(path)).expanduser().absolute()).is_dir():
        raise UsageError(
            f"data.path={'null' if path is None else path} is not a folder. Name one that holds a folder "
            "of images for each class, or train/ and val/ folders that do."
        )
    check.whole("image_size", image_size, 1, 2**14)
    check.whole("max_pixels", max_pixels)
    check.flag("check_images", check_images)
    check.flag("skip_damaged", skip_damaged)
    if skip_damaged and not check_images:
        raise UsageError("data.skip_damaged=true needs data.check_images=true, to find what to skip.")
    mean, std = normalisation(mean, std, like)
    pipelines = build_pipelines(train_transform, val_transform, image_size, mean, std, erase_probability)
    shape = pipelines[0].channels, image_size, (mean, std) if pipelines[0].normalises else None

    images = functools.partial(_ImageFiles, max_pixels=max_pixels, may_read_all=check_images)

    def whole(folder: Path, class_names: list[str] | None) -> Splits:
        listing = list_whole(folder, val_folder if like is not None else None)
        if check_images:
            _drop_damaged([listing], skip_damaged, max_pixels)
        names = class_names or _class_names(listing)
        return Splits(None, test=images(_samples(listing, names), pipelines[1]), **facts(names, *shape))

    if like is not None:
        return whole(root, like.get("class_names"))
    others = [Path(other).expanduser().absolute() for other in (test_path, *held_out) if other]
    if test_path and not others[0].is_dir():
        raise UsageError(f"data.test_path={test_path} is not a folder. Name one that holds a folder for each class.")
    listings = list_splits(root, train_folder, val_folder, others, _old_split)
    if listings[1:] and val_fraction is not None:
        raise UsageError(
            f"data.val_fraction={val_fraction} has no effect, as {listings[1].folder} exists. Leave it out."
        )

    skipped = _drop_damaged(listings, skip_damaged, max_pixels) if check_images else 0
    class_names = _class_names(listings[0])
    train = _samples(listings[0], class_names)
    if listings[1:]:
        val = _samples(listings[1], class_names)
    else:
        fraction = _DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        labels = np.array([label for _, label in train])
        if _old_split or not fraction:
            mask = draw_by_class(labels, fraction, split_seed)
        else:
            mask = draw_held_out(file_keys([file.path for file, _ in train]), fraction, split_seed, labels)
        train, val = list(compress(train, ~mask)), list(compress(train, mask))

    return Splits(
        train=images(train, pipelines[0]),
        val=images(val, pipelines[1]) if val else None,
        test=whole(others[0], class_names).test if test_path else None,
        fingerprint=_fingerprint(class_names, train, val),
        description=_describe(listings, len(train), len(val), skipped),
        **facts(class_names, *shape),
    )


class _ImageFiles(DecodedImages):
    def __init__(self, samples: list[_Sample], pipeline: Pipeline, max_pixels: int, may_read_all: bool) -> None:
        # Arrays: by counting references, each forked worker would end up with its own copy of a list.
        self.paths = np.array([os.fsencode(file.path) for file, _ in samples])
        self.labels = np.array([label for _, label in samples])
        self.pipeline = pipeline
        self.max_pixels, self._may_read_all = max_pixels, may_read_all

    def content_keys(self) -> np.ndarray | None:
        return file_keys(list(map(os.fsdecode, self.paths))) if self._may_read_all else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = os.fsdecode(self.paths[index])
        try:
            image = load_image(path, self.max_pixels)
        except ImageError as error:
            raise RunError(f"Cannot use the image {path}: {error}. Repair or remove it.") from None
        return self.pipeline(image), int(self.labels[index])


def _drop_damaged(listings: list[Listing], skip: bool, max_pixels: int) -> int:
    """Takes the images that cannot be used out of the listings, and counts them."""
    groups = ([file.path for file in files] for listing in listings for files in listing.classes.values())
    damaged = find_damaged(groups, max_pixels)
    if not damaged:
        return 0
    named = "".join(f"\n  {path}: {fault}" for path, fault in list(damaged.items())[:_MOST_NAMED])
    if len(damaged) > _MOST_NAMED:
        named += f"\n  and {len(damaged) - _MOST_NAMED} more"
    if not skip:
        raise UsageError(
            f"{len(damaged)} of the images cannot be used. Repair or remove them, or set "
            f"data.skip_damaged=true to train without them.{named}"
        )
    logging.getLogger(__name__).warning("Skipping %d of the images:%s", len(damaged), named)
    for listing in listings:
        kept = {name: [file for file in files if file.path not in damaged] for name, files in listing.classes.items()}
        listing.classes = {name: files for name, files in kept.items() if files}
    return len(damaged)


def _class_names(listing: Listing) -> list[str]:
    if len(listing.classes) == 1:
        raise UsageError(
            f"{listing.folder} has images in one folder only, {next(iter(listing.classes))}/, and a classifier needs "
            f"two classes or more{_unread([listing])}. If the classes are inside that folder, set data.path to it."
        )
    return list(listing.classes)


def _samples(listing: Listing, class_names: list[str]) -> list[_Sample]:
    folder, classes = listing.folder, listing.classes
    if not classes:
        raise UsageError(
            f"{folder} has no class folders with images{_unread([listing])}. Put each class in a folder of its own, "
            f"such as {folder / 'cat' / '1.jpg'}."
        )
    labels = {name: label for label, name in enumerate(class_names)}
    if unknown := [name for name in classes if name not in labels]:
        raise UsageError(
            f"{folder} has classes with no training images: {', '.join(unknown[:_MOST_NAMED])}."
            f"{suggest(unknown[0], class_names)} Rename or remove these folders, or add training images."
        )
    return [(file, labels[name]) for name, files in classes.items() for file in files]


def _fingerprint(class_names: list[str], *splits: list[_Sample]) -> str:
    listed = [[(file.name, file.size, label) for file, label in samples] for samples in splits]
    return hashlib.sha256(json.dumps([class_names, listed]).encode()).hexdigest()[:32]


def _describe(listings: list[Listing], train: int, val: int, skipped: int) -> str:
    names = list(listings[0].classes)
    parts = [
        f"{len(names)} classes ({', '.join(names[:3])}{', ...' if names[3:] else ''})",
        f"{train:,} training images",
    ]
    if val:
        parts.append(f"validation from {listings[1].folder.name}/" if listings[1:] else f"{val} held out")
    if skipped:
        parts.append(f"{skipped} damaged or oversized skipped")
    if loose := sum(listing.loose for listing in listings):
        parts.append(f"{loose} outside any class ignored")
    return ", ".join(parts) + _unread(listings)


def _unread(listings: list[Listing]) -> str:
    suffixes = sum((listing.other_suffixes for listing in listings), Counter[str]())
    commonest = ", ".join(suffix for suffix, _ in suffixes.most_common(3))
    return f"; {suffixes.total()} with an unknown suffix not read ({commonest})" if suffixes else ""

"""`data=image_folder`: a folder of images for each class."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from trainer.data.base import Splits
from trainer.data.image_files import ImageError, find_damaged, load_image
from trainer.data.image_listing import Classes, ImageFile, count_loose_images, find_splits, list_classes
from trainer.data.image_options import check_flag, check_whole, held_out
from trainer.data.image_transforms import Pipeline, Transforms, build_pipelines
from trainer.errors import RunError, UsageError, suggest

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
) -> Splits:
    if path is None or not (root := Path(str(path)).expanduser().absolute()).is_dir():
        raise UsageError(
            f"data.path={'null' if path is None else path} is not a folder. Name one that holds a folder "
            "of images for each class, or train/ and val/ folders that do."
        )
    check_whole("image_size", image_size, 1, 2**14)
    check_whole("max_pixels", max_pixels, 1)
    check_flag("check_images", check_images)
    check_flag("skip_damaged", skip_damaged)
    if skip_damaged and not check_images:
        raise UsageError("data.skip_damaged=true needs data.check_images=true, to find what to skip.")
    train_folder, val_folder = find_splits(root)
    if val_folder and val_fraction is not None:
        raise UsageError(f"data.val_fraction={val_fraction} has no effect, as {val_folder} exists. Leave it out.")

    folders = [train_folder, val_folder] if val_folder else [train_folder]
    listings = [list_classes(folder) for folder in folders]
    skipped = 0
    if check_images:
        listings, skipped = _without_damaged(listings, skip_damaged, max_pixels)
    class_names = _class_names(listings[0], train_folder)
    train = _samples(listings[0], class_names, train_folder)
    if val_folder:
        val = _samples(listings[1], class_names, val_folder)
    else:
        fraction = _DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        mask = held_out(np.array([label for _, label in train]), fraction, split_seed)
        train, val = list(compress(train, ~mask)), list(compress(train, mask))

    pipelines = build_pipelines(train_transform, val_transform, image_size, mean, std)
    return Splits(
        train=_ImageFiles(train, pipelines[0], max_pixels),
        val=_ImageFiles(val, pipelines[1], max_pixels) if val else None,
        sizes={
            "num_classes": len(class_names),
            "in_channels": pipelines[0].channels,
            "image_size": image_size,
        },
        fingerprint=_fingerprint(class_names, train, val),
        description=_describe(class_names, val_folder, len(val), skipped, sum(map(count_loose_images, folders))),
        class_names=class_names,
    )


class _ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(self, samples: list[_Sample], pipeline: Pipeline, max_pixels: int) -> None:
        # Arrays: by counting references, each forked worker would end up with its own copy of a list.
        self.paths = np.array([os.fsencode(file.path) for file, _ in samples])
        self.labels = np.array([label for _, label in samples])
        self.pipeline = pipeline
        self.max_pixels = max_pixels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = os.fsdecode(self.paths[index])
        try:
            image = load_image(path, self.max_pixels)
        except ImageError as error:
            raise RunError(f"Cannot use the image {path}: {error}. Repair or remove it.") from None
        return self.pipeline(image), int(self.labels[index])


def _without_damaged(listings: list[Classes], skip: bool, max_pixels: int) -> tuple[list[Classes], int]:
    groups = ([file.path for file in files] for classes in listings for files in classes.values())
    damaged = find_damaged(groups, max_pixels)
    if not damaged:
        return listings, 0
    named = "".join(f"\n  {path}: {fault}" for path, fault in list(damaged.items())[:_MOST_NAMED])
    if len(damaged) > _MOST_NAMED:
        named += f"\n  and {len(damaged) - _MOST_NAMED} more"
    if not skip:
        raise UsageError(
            f"{len(damaged)} of the images cannot be used. Repair or remove them, or set "
            f"data.skip_damaged=true to train without them.{named}"
        )
    logging.getLogger(__name__).warning("Skipping %d of the images:%s", len(damaged), named)

    def sound(classes: Classes) -> Classes:
        kept = {name: [file for file in files if file.path not in damaged] for name, files in classes.items()}
        return {name: files for name, files in kept.items() if files}

    return [sound(classes) for classes in listings], len(damaged)


def _class_names(classes: Classes, folder: Path) -> list[str]:
    if len(classes) == 1:
        raise UsageError(
            f"{folder} has images in one folder only, {next(iter(classes))}/, and a classifier needs two "
            "classes or more. If the classes are inside that folder, set data.path to it."
        )
    return list(classes)


def _samples(classes: Classes, class_names: list[str], folder: Path) -> list[_Sample]:
    if not classes:
        raise UsageError(
            f"{folder} has no class folders with images. Put each class in a folder of its own, "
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


def _describe(class_names: list[str], val_folder: Path | None, val: int, skipped: int, loose: int) -> str:
    parts = [f"{len(class_names)} classes"]
    if val:
        parts.append(f"validation from {val_folder.name}/" if val_folder else f"{val} held out")
    if skipped:
        parts.append(f"{skipped} damaged or oversized skipped")
    if loose:
        parts.append(f"{loose} outside any class ignored")
    return ", ".join(parts)

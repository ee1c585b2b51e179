"""Finds the splits, classes and images in a folder."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from trainer.data.folders import entries, is_folder, walk
from trainer.data.held_out import split_named
from trainer.errors import UsageError, suggest

# HEIC cannot be decoded. It is listed so that such photos are reported, and not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_PLAIN_NAMES = ("train", "training", "val", "valid", "validation")  # which go before any other


class ImageFile(NamedTuple):
    name: str  # below its class's folder, spelled the same on every system
    path: str
    size: int


class Listing:
    """The images at any depth below each subfolder that has some, both in order of name, and what else is there."""

    def __init__(self, folder: Path, without: Collection[Path] = ()) -> None:
        """`without` are the real paths of subfolders that are no classes."""
        self.folder = folder
        self.loose = 0  # images outside any class
        self.other_suffixes: Counter[str] = Counter()  # of the files inside the classes
        found: dict[str, list[ImageFile]] = {}
        real = folder.resolve()
        for entry in entries(folder):
            if not is_folder(entry):
                self.loose += entry.name.lower().endswith(_SUFFIXES)
                continue
            if Path(entry).resolve() in without:
                continue
            images = found.setdefault(_spelling(entry.name), [])
            for file in walk(Path(entry), {real, *real.parents}):
                if file.name.lower().endswith(_SUFFIXES):
                    # A broken link is reported with the damaged images.
                    size = file.stat().st_size if file.is_file() else 0
                    images.append(ImageFile(_spelling(file.path[len(entry.path) + 1 :]), file.path, size))
                else:
                    self.other_suffixes[Path(_spelling(file.name)).suffix.lower() or "none"] += 1
        self.classes = {name: sorted(files) for name, files in sorted(found.items()) if files}


def list_whole(root: Path, named: str | None = None) -> Listing:
    """The listing of an extra set: the classes in `root`, or if it holds splits, in its test or validation split."""
    return Listing(_whole_folder(root, named))


def _whole_folder(root: Path, named: str | None = None) -> Path:
    splits = {split_named(entry.name): Path(entry) for entry in entries(root) if is_folder(entry)}
    usual = [splits[name] for name in ("test", "val") if name in splits and "train" in splits]
    return root / named if named else usual[0] if usual else root


def list_splits(
    root: Path, train_folder: str | None, val_folder: str | None, held_out: Collection[Path], is_old: bool
) -> list[Listing]:
    """The listing of the training classes, then that of the validation classes if there are any.

    `held_out` are the paths of extra sets. A run that `is_old` has known fewer names of splits.
    """
    others = {_whole_folder(other).resolve() for other in held_out if other.is_dir()}
    subfolders = [Path(entry) for entry in entries(root) if is_folder(entry)]

    def find(key: str, given: str | None, split: str) -> Path | None:
        if given is not None:
            if not (root / str(given)).is_dir():
                nearest = suggest(str(given), (folder.name for folder in subfolders))
                raise UsageError(f"data.{key}={given} is not a folder in {root}.{nearest}")
            return root / str(given)
        usual = [folder for folder in subfolders if split_named(folder.name) == split]
        usual = [folder for folder in usual if folder.name.lower() in _PLAIN_NAMES] or [
            folder for folder in usual if not (is_old or folder.resolve() in others)
        ]
        if len(usual) > 1:
            raise UsageError(f"{root} has both {usual[0].name}/ and {usual[1].name}/. Set data.{key} to one of them.")
        return usual[0] if usual else None

    train = find("train_folder", train_folder, "train")
    val = find("val_folder", val_folder, "" if train == root else "val")
    if val and not train:
        raise UsageError(f"{root} has {val.name}/ but no train/. Set data.train_folder to the training folder.")
    if train and val and val.is_relative_to(train):
        raise UsageError(
            f"{val} would be trained on too. Set data.train_folder and data.val_folder to separate folders."
        )
    listing = Listing(train or root, others)
    if train_folder is None:
        is_alone = not val and not any(split_named(folder.name) == "test" for folder in subfolders)
        # Beside bus/ and car/, a train/ that is full of pictures is a class.
        if train and is_alone and listing.loose >= max(1, sum(map(len, listing.classes.values()))):
            listing = Listing(root, others)
        if listing.folder == root:
            _refuse_splits_as_classes(listing)
        if not is_old:
            _refuse_held_out_class(listing, root)
    trained = listing.folder.resolve()
    for other in others:
        if trained.is_relative_to(other) or (other.is_relative_to(trained) and other.parent != trained):
            raise UsageError(
                f"{other} is a validation or test set, and would be trained on too. Give separate folders."
            )
    return [listing, Listing(val)] if val else [listing]


def _refuse_held_out_class(listing: Listing, root: Path) -> None:
    """One that is named as held out, or that holds folders with the names of other classes."""
    names_may_be_splits = listing.folder == root and "train" not in map(split_named, listing.classes)
    for name, files in listing.classes.items():
        inner = {file.name.split("/")[0] for file in files if "/" in file.name} - {name}
        if (names_may_be_splits and split_named(name) in ("val", "test")) or len(inner & listing.classes.keys()) > 1:
            raise UsageError(
                f"{listing.folder / name} would be trained on as a class. Give it as data.test_path, or move it. "
                f"If it is a class, set data.train_folder={listing.folder.relative_to(root)} instead."
            )


def _refuse_splits_as_classes(listing: Listing) -> None:
    """Splits repeat the same class folders. So may classes, as in cat/2020 and dog/2020: only the user can tell."""
    inner = {
        name: {file.name.split("/")[-2] for file in files if "/" in file.name}
        for name, files in listing.classes.items()
    }
    counts = Counter(folder for folders in inner.values() for folder in folders)
    alike = [name for name, folders in inner.items() if any(counts[folder] > 1 for folder in folders)]
    if 2 * len(alike) >= len(inner) and any(len(inner[name]) > 1 for name in alike):
        first, second, *_ = sorted(alike, key=lambda name: -len(listing.classes[name]))
        repeated = [f"{folder}/" for folder in sorted(counts) if counts[folder] > 1]
        raise UsageError(
            f"In {listing.folder}, {first}/ and {second}/ look like splits and not like classes, because the same "
            f"folders recur in them: {', '.join(repeated[:3])}. If they are, name them, as in "
            f"data.train_folder={first} data.val_folder={second}. If they are classes, set data.train_folder=. instead."
        )


def _spelling(name: str) -> str:
    # macOS writes é as e and an accent; old archives leave bytes that are not UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))

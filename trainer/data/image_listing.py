"""Finding the splits, classes and images in a folder, whatever else has gathered there."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainer.errors import UsageError

# HEIC cannot be decoded. It is listed so that such photos are reported, and not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_TRAIN = ("train", "training")
_VAL = ("val", "valid", "validation")
_TEST = ("test", "testing")


class ImageFile(NamedTuple):
    name: str  # below its class's folder, spelled the same on every system
    path: str
    size: int


Classes = dict[str, list[ImageFile]]


def find_splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of validation classes if there is one."""
    folders = [Path(entry) for entry in _entries(root) if _is_folder(entry)]
    train, val, test = ([f for f in folders if f.name.lower() in names] for names in (_TRAIN, _VAL, _TEST))
    if not train or (not val and not test and _is_class(train[0])):
        if val:
            raise UsageError(f"{root} has {val[0].name}/ but no train/. Name the training folder train.")
        return root, None
    for same in (train, val):
        if len(same) > 1:
            raise UsageError(f"{root} has both {same[0].name}/ and {same[1].name}/. Keep one of them.")
    return train[0], val[0] if val else None


def list_classes(folder: Path) -> Classes:
    """The images at any depth below each subfolder that has some, both in order of name."""
    classes: Classes = {}
    real = folder.resolve()
    for entry in filter(_is_folder, _entries(folder)):
        classes.setdefault(_spelling(entry), []).extend(_walk(Path(entry), "", {real, *real.parents}))
    return {name: sorted(files) for name, files in sorted(classes.items()) if files}


def count_loose_images(folder: Path) -> int:
    return sum(_is_image(entry) and not _is_folder(entry) for entry in _entries(folder))


def _is_class(folder: Path) -> bool:
    """Beside bus/ and car/, a train/ that is full of pictures is a class."""
    loose = count_loose_images(folder)
    return loose > 0 and loose >= sum(map(len, list_classes(folder).values()))


def _walk(folder: Path, prefix: str, ancestors: set[Path]) -> Iterator[ImageFile]:
    if (real := folder.resolve()) in ancestors:  # a link that leads back up
        return
    for entry in _entries(folder):
        name = prefix + _spelling(entry)
        if _is_folder(entry):
            yield from _walk(Path(entry), f"{name}/", ancestors | {real})
        elif _is_image(entry):
            try:
                size = entry.stat().st_size
            except OSError:  # a broken link, which is reported with the damaged images
                size = 0
            yield ImageFile(name, entry.path, size)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder} ({error.strerror}). Check data.path and its permissions.") from None
    return sorted(kept, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    if entry.is_symlink() and not Path(entry).exists():
        # It may have been a whole class, on a disk that is not mounted.
        if not Path(entry).suffix:
            raise UsageError(f"The link {entry.path} leads nowhere. Repair or remove it.")
        return False
    return entry.is_dir()


def _is_image(entry: os.DirEntry[str]) -> bool:
    return entry.name.lower().endswith(_SUFFIXES)


def _spelling(entry: os.DirEntry[str]) -> str:
    # macOS writes é as e and an accent; old archives leave bytes that are not UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="backslashreplace"))

"""Decoding an image file to upright 8-bit RGB, and finding the files for which that fails."""

import contextlib
import functools
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from rich.console import Console
from rich.progress import track

from trainer.data.cache import cached, entry_name
from trainer.loading.content import key_of

# Not all that Pillow opens: for EPS, whatever the file's name, it would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
# Resizing the short side of a thinner strip than this takes gigabytes.
_MAX_ASPECT_RATIO = 1000


class ImageError(Exception):
    """Why a file cannot be trained on, without its path."""


def load_image(path: str | IO[bytes], max_pixels: int, *, draft: bool = False) -> Image.Image:
    """With `draft`, a JPEG is read to its end but decoded at an eighth of its size."""
    try:
        with Image.open(path, formats=_installed_formats()) as image:
            width, height = image.size
            if width * height > max_pixels:
                raise ImageError(f"{width} × {height} pixels, more than data.max_pixels={max_pixels}")
            if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
                raise ImageError(f"{width} × {height} pixels, too thin a strip to resize")
            if draft:
                image.draft(None, (1, 1))
            image.load()
            # In place, a sound picture is upright before its unsound metadata can fail to be rewritten.
            with contextlib.suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise ImageError("not an image in a supported format, such as JPEG or PNG") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(getattr(error, "strerror", None) or str(error) or repr(error)) from None


@functools.cache
def _installed_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        if not 0 <= values.min() <= values.max() <= white:
            raise ImageError(f"pixel values outside 0 to {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")  # which would copy it


def find_damaged(groups: Iterable[list[str]], max_pixels: int) -> dict[str, str]:
    """What is wrong with each file that cannot be loaded. A group is decoded again only when it changes."""
    _installed_formats()  # before the threads, since Image.init is not safe among them
    console = Console(stderr=True)
    quiet = not console.is_terminal
    damaged: dict[str, str] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's do not name the file
        for paths in track(list(groups), "Checking images", console=console, transient=True, disable=quiet):
            # Suspects are always tried again, so that a passing fault of the disk is not remembered.
            suspects = _suspects(paths, max_pixels, pool)
            damaged |= {path: fault for path in suspects if (fault := _fault(path, max_pixels))}
    return damaged


def _fault(path: str, max_pixels: int) -> str | None:
    try:
        load_image(path, max_pixels, draft=True)
    except ImageError as error:
        return str(error)
    return None


def _suspects(paths: list[str], max_pixels: int, pool: Executor) -> list[str]:
    def check(folder: Path) -> None:
        faults = pool.map(functools.partial(_fault, max_pixels=max_pixels), paths)
        suspects = [path for path, fault in zip(paths, faults, strict=True) if fault]
        (folder / "suspects.json").write_text(json.dumps(suspects))

    return json.loads((cached(f"image_checks/{entry_name(max_pixels, paths)}", check) / "suspects.json").read_text())


def file_keys(paths: Sequence[str]) -> np.ndarray:
    """A key of each file's bytes. A folder's files are read again only when one of them changes."""

    def key(path: str) -> int:
        with contextlib.suppress(OSError):  # it is reported when it is decoded
            return key_of(Path(path).read_bytes())
        return key_of(os.fsencode(path))

    def of_group(group: list[str]) -> np.ndarray:
        def fill(folder: Path) -> None:
            np.fromiter(pool.map(key, group), np.uint64).tofile(folder / "keys.bin")

        return np.fromfile(cached(f"image_keys/{entry_name(None, group)}", fill) / "keys.bin", np.uint64)

    with ThreadPoolExecutor(16) as pool:
        return np.concatenate([of_group(list(group)) for _, group in itertools.groupby(paths, _class_folder(paths))])


def _class_folder(paths: Sequence[str]) -> Callable[[str], str]:
    start = len(os.path.commonpath(paths)) + 1
    return lambda path: path[start:].partition(os.sep)[0] if os.sep in path[start:] else ""

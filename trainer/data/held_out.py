"""Which files are named as held out, and which samples a draw holds out. One rule serves all data."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from trainer.data._checks import check
from trainer.loading.seeding import derive, mix

_SPLITS = dict.fromkeys(("val", "valid", "validation", "dev", "eval", "heldout", "holdout"), "val")
_SPLITS |= dict.fromkeys(("test", "testing"), "test") | dict.fromkeys(("train", "training"), "train")
_FILLERS = ("set", "data", "split", "images", "of", "part", "shard")


def _words(name: str) -> list[str]:
    found = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", re.sub("(?i)(h[eo]ld).out", r"\1out", name))
    words = (re.sub(f"(?<=.)({'|'.join(_FILLERS[:4])})$", "", word.lower()) for word in found)
    return [word for word in words if word not in _FILLERS]


def split_named(name: str) -> str | None:
    """`train`, `val` or `test`, if that is all that a name says, as in `dev`, `test_set` or `validation-00001`."""
    words = _words(name)
    return _SPLITS.get(words[0]) if len(words) == 1 else None


def mentioned_split(path: Path) -> str | None:
    """`val` or `test`, if any word in a file's or its folder's name says so."""
    return next((split for word in _words(str(path)) if (split := _SPLITS.get(word)) in ("val", "test")), None)


def is_exact(path: Path, others: Collection[Path]) -> bool:
    """Whether that word names a split: it stands alone, or it is all that tells the name from one of the `others`."""
    if any(split_named(part) in ("val", "test") for part in (*path.parts[:-1], path.stem)):
        return True

    def rest(name: Path) -> list[str]:
        return [word for word in _words(str(name)) if word not in _SPLITS]

    return any(rest(other) == rest(path) and not mentioned_split(other) for other in others)


def draw_held_out(keys: np.ndarray, fraction: float, seed: int, labels: np.ndarray | None = None) -> np.ndarray:
    """A mask of the validation samples. Each is drawn by its own content, so it stays on its side as the data grows.

    Only where that would leave no validation sample, or a class no training sample, is one moved.
    """
    check.fraction("val_fraction", fraction)
    draws = mix(keys, derive("validation", check.whole("split_seed", seed, low=0))) / 2**64
    mask, labels = draws < fraction, np.zeros(len(keys)) if labels is None else labels
    for label in np.setdiff1d(labels[mask], labels[~mask]):
        mask[(labels == label) & (draws == draws[labels == label].max())] = False
    if fraction and not mask.any():
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        mask[np.argmin(np.where(counts[classes] > 1, draws, 2))] = counts.max() > 1
    return mask

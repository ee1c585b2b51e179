"""What every image data option has: the validation split, the normalisation, and facts for the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainer.data._checks import check
from trainer.errors import UsageError
from trainer.loading.datasets import Normalisation


def draw_by_class(labels: np.ndarray, val_fraction: float, split_seed: int) -> np.ndarray:
    """A mask of the validation samples of a set that never grows. Each class has some on both sides if it can."""
    check.fraction("val_fraction", val_fraction)
    check.whole("split_seed", split_seed, 0, 2**32 - 1)
    mask = np.zeros(len(labels), bool)
    if val_fraction:
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            count = min(max(round(val_fraction * len(members)), 1), len(members) - 1)
            # RandomState's stream is frozen; a Generator's may change with numpy's version.
            mask[np.random.RandomState([split_seed, label]).permutation(members)[:count]] = True
    return mask


def normalisation(mean: Any, std: Any, like: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """An extra set takes that of the run, which `like` describes."""
    return (like["mean"], like["std"]) if like and "mean" in like else (mean, std)


def channel_statistics(mean: Sequence[float], std: Sequence[float], channels: int) -> tuple[np.ndarray, np.ndarray]:
    """`mean` and `std`, checked, each of shape (C,)."""

    def per_channel(key: str, given: Sequence[float]) -> np.ndarray:
        try:
            values = np.broadcast_to(np.asarray(given, np.float32), channels)
            if ((values >= 0) & (values <= 1)).all() and (key == "mean" or values.all()):
                return values
        except (TypeError, ValueError):
            pass
        raise UsageError(
            f"data.{key}={given!r} must be one number, or one for each channel (these images have "
            f"{channels}), on a scale from 0 to 1{'' if key == 'mean' else ' and above 0'}."
        )

    return per_channel("mean", mean), per_channel("std", std)


def normalisation_of(*terms: Any) -> Normalisation:
    """Takes its four terms, each as one number or one for each channel."""
    return Normalisation(torch.from_numpy(np.stack(np.broadcast_arrays(*terms)).astype(np.float32))[..., None, None])


def facts(class_names: list[str], channels: int, image_size: int, statistics: Any) -> dict[str, Any]:
    """The fields of `Splits` that describe the images. `statistics` is (mean, std), or None if not applied."""
    shape = {"in_channels": channels, "image_size": image_size}
    inference: dict[str, Any] = {"class_names": class_names, **shape}
    if statistics is not None:
        inference["mean"], inference["std"] = (np.broadcast_to(np.float64(x), channels).tolist() for x in statistics)
    return {"sizes": {"num_classes": len(class_names), **shape}, "class_names": class_names, "inference": inference}

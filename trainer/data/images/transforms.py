"""The user's transforms, followed by normalisation, from a PIL image to a model's input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from trainer.data.images.options import channel_statistics
from trainer.errors import UsageError

Transforms = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None


class Pipeline:
    """Normalises what the transforms leave as bytes. Floats are taken to be normalised already."""

    def __init__(
        self, key: str, transforms: Transforms, image_size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        self.key = key
        self.image_size = image_size
        listed: Sequence[Any] = transforms if isinstance(transforms, list | tuple) else [transforms]
        self.steps = [step for step in listed if step is not None]
        if wrong := [step for step in self.steps if not callable(step)]:
            raise UsageError(
                f"data.{key} holds {wrong[0]!r}, which is not a transform. Write a list such as "
                f"[{{_target_: torchvision.transforms.v2.CenterCrop, size: {image_size}}}]."
            )
        with torch.random.fork_rng(devices=[]):  # so that the choice of transforms cannot move the weights
            example = self._transform(Image.new("RGB", (image_size, image_size)))
        self.channels = len(example)
        self.normalises = example.dtype == torch.uint8
        if self.normalises:
            statistics = channel_statistics(mean, std, self.channels)
            self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in statistics)  # (C, 1, 1)

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = self._transform(image)  # (C, H, W)
        return pixels.float().div_(255).sub_(self.mean).div_(self.std) if self.normalises else pixels

    def _transform(self, image: Any) -> Tensor:
        for step in self.steps:
            image = step(image)
        if isinstance(image, Image.Image):
            image = pil_to_tensor(image)
        if not isinstance(image, Tensor) or image.shape[1:] != (self.image_size, self.image_size):
            found = f"shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image).__name__
            raise UsageError(
                f"data.{self.key} must give one square image of data.image_size={self.image_size} pixels "
                f"a side, and gave {found}. Resize or crop to that size, or change data.image_size."
            )
        return image.as_subclass(Tensor)


def build_pipelines(
    train_transform: Transforms,
    val_transform: Transforms,
    image_size: int,
    mean: Sequence[float],
    std: Sequence[float],
) -> tuple[Pipeline, Pipeline]:
    train = Pipeline("train_transform", train_transform, image_size, mean, std)
    val = Pipeline("val_transform", val_transform, image_size, mean, std)
    if train.channels != val.channels:
        raise UsageError(
            f"data.train_transform and data.val_transform give {train.channels} and {val.channels} "
            "channels. Convert the colours in both or in neither."
        )
    if train.normalises != val.normalises:
        floats, other = (val, train) if train.normalises else (train, val)
        raise UsageError(
            f"data.{floats.key} converts to floats and data.{other.key} does not, so the two could be "
            "scaled differently. Convert and normalise in both, or in neither to use data.mean and data.std."
        )
    return train, val

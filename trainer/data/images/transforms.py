"""The user's transforms, followed by normalisation, from a PIL image to a model's input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2.functional import pil_to_tensor

from trainer.data._checks import check
from trainer.data.images.options import channel_statistics
from trainer.errors import UsageError

Transforms = Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None


class Pipeline:
    """Normalises what the transforms leave as bytes. Floats are taken to be normalised already.

    Last, with `erase_probability`, a random box is filled with standard normal noise.
    """

    def __init__(
        self,
        key: str,
        transforms: Transforms,
        image_size: int,
        mean: Sequence[float],
        std: Sequence[float],
        erase_probability: float | None = None,
        mode: str = "RGB",
    ) -> None:
        if erase_probability is not None:
            is_valid = type(erase_probability) in (int, float) and 0 <= erase_probability <= 1
            check.require("erase_probability", erase_probability, is_valid, "from 0 to 1")
        self.erase = v2.RandomErasing(erase_probability, value="random") if erase_probability else None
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
            example = self._transform(Image.new(mode, (image_size, image_size)))
        self.channels = len(example)
        self.normalises = example.dtype == torch.uint8
        if self.normalises:
            statistics = channel_statistics(mean, std, self.channels)
            self.mean, self.std = (torch.tensor(values).view(-1, 1, 1) for values in statistics)  # (C, 1, 1)

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = self._transform(image)  # (C, H, W)
        if self.normalises:
            pixels = pixels.float().div_(255).sub_(self.mean).div_(self.std)
        return self.erase(pixels) if self.erase else pixels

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


def centre_crop(size: int, fraction: float) -> v2.Compose:
    """Returns a transform that keeps the central `fraction` of the short side, as a square of `size` pixels."""
    return v2.Compose([v2.Resize(int(size / fraction), InterpolationMode.BICUBIC), v2.CenterCrop(size)])


def build_pipelines(
    train_transform: Transforms,
    val_transform: Transforms,
    image_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    erase_probability: float | None,
) -> tuple[Pipeline, Pipeline]:
    train = Pipeline("train_transform", train_transform, image_size, mean, std, erase_probability)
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

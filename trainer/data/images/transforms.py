"""The user's transforms, followed by normalisation, from a PIL image to a model's input."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2.functional import pil_to_tensor

from trainer.data._checks import check
from trainer.data.images.options import channel_statistics, normalisation_of
from trainer.errors import UsageError
from trainer.loading.datasets import Normalisation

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
        self.normalisation: Normalisation | None = None
        if self.normalises:
            self.normalisation = normalisation_of(255, 1, *channel_statistics(mean, std, self.channels))

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = self._transform(image)  # (C, H, W)
        pixels = pixels if self.normalisation is None else self.normalisation.of(pixels)
        return self.erase(pixels) if self.erase else pixels

    def as_bytes(self) -> "tuple[Pipeline, Normalisation] | None":
        """This pipeline without its normalisation, and that, if it is the last step."""
        if self.normalisation is None or self.erase:
            return None
        twin = copy.copy(self)
        twin.normalisation = None
        return twin, self.normalisation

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


class DecodedImages(Dataset[tuple[Tensor, int]]):
    """A data set that decodes each image as it is read, and passes it through its `pipeline`."""

    pipeline: Pipeline
    prefers_workers = True

    def as_bytes(self) -> "tuple[DecodedImages, Normalisation] | None":
        if (offer := self.pipeline.as_bytes()) is None:
            return None
        twin = copy.copy(self)
        twin.pipeline = offer[0]
        return twin, offer[1]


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

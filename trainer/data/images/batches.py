"""Images held in memory as bytes, and cropped, flipped and normalised a whole batch at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch import Tensor

from trainer.data.images.options import channel_statistics, normalisation_of
from trainer.loading.content import row_keys
from trainer.loading.datasets import BatchedDataset, Normalisation
from trainer.loading.seeding import derive, seed_all
from trainer.parallel.workarounds import image_memory_format


class InMemoryImages(BatchedDataset):
    """uint8 `images` of shape (N, H, W, C) and their labels. Batches are float32, channels_last where safe.

    A `pipeline` takes each cropped and flipped image, and normalises it itself.
    """

    def __init__(
        self,
        images: np.ndarray,
        labels: np.ndarray,
        mean: Sequence[float],
        std: Sequence[float],
        crop_padding: int = 0,
        flip: bool = False,
        pipeline: Any = None,
    ) -> None:
        self.images = np.ascontiguousarray(images)
        self.labels = labels.astype(np.int64)
        self.crop_padding = crop_padding
        self.flip = flip
        self.pipeline, self.prefers_workers = pipeline, pipeline is not None
        self._dtype: Any = np.float32
        self._channels_last = image_memory_format() == torch.channels_last
        _, height, width, channels = images.shape
        means, stds = channel_statistics(mean, std, channels)
        # As long as a whole image: numpy is slow to broadcast along an axis of length 3.
        self._scale = np.tile(1 / (255 * stds), (height, width, 1))  # (H, W, C)
        self._shift = np.tile(means / stds, (height, width, 1))

    def content_keys(self) -> np.ndarray:
        return row_keys(
            self.images.reshape(len(self.images), -1).view(np.uint32 if self.images[0].size % 4 == 0 else np.uint8)
        )

    def __len__(self) -> int:
        return len(self.labels)

    def as_bytes(self) -> "tuple[InMemoryImages, Normalisation] | None":
        own = None, normalisation_of(1, self._scale[0, 0], self._shift[0, 0], 1)
        if (offer := self.pipeline.as_bytes() if self.pipeline else own) is None:
            return None
        twin = copy.copy(self)
        twin.pipeline, twin._dtype = offer[0], np.uint8
        return twin, offer[1]

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Tensor, Tensor]:
        images = self.images[indices]  # (B, H, W, C)
        if self.flip:
            chosen = np.flatnonzero(seeds & np.uint64(1))
            images[chosen] = _mirror(images[chosen])
        if self.crop_padding:
            images = _crop(images, self.crop_padding, seeds >> np.uint64(1))
        inputs = images.astype(self._dtype, copy=False)
        if self.pipeline:
            for row, image, seed in zip(inputs, images, seeds.tolist(), strict=True):
                seed_all(derive("transform", seed))
                picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
                row[:] = self.pipeline(picture).permute(1, 2, 0).numpy()
        elif self._dtype == np.float32:
            inputs *= self._scale
            inputs -= self._shift
        pixels = torch.from_numpy(inputs).permute(0, 3, 1, 2)  # (B, C, H, W)
        if not self._channels_last:  # with one channel, contiguous() would leave the strides as they are
            pixels = pixels.clone(memory_format=torch.contiguous_format)
        return pixels, torch.from_numpy(self.labels[indices])


def _mirror(images: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    # One gather along each row; reversing the W axis would copy C bytes at a time.
    order = np.arange(width * channels).reshape(width, channels)[::-1].ravel()
    return images.reshape(count, height, width * channels).take(order, axis=2).reshape(images.shape)


def _crop(images: np.ndarray, padding: int, seeds: np.ndarray) -> np.ndarray:
    """A window of each image's own size, from that image padded with black."""
    count, height, width, channels = images.shape
    padded = np.zeros((count, height + 2 * padding, width + 2 * padding, channels), np.uint8)
    padded[:, padding:-padding, padding:-padding] = images
    positions = 2 * padding + 1
    top, left = np.divmod((seeds % np.uint64(positions**2)).astype(np.int64), positions)
    windows = sliding_window_view(padded, images.shape)  # (1, top, left, 1, B, H, W, C)
    return windows[0, top, left, 0, np.arange(count)]  # (B, H, W, C)

"""Segmentation with DCP's optimizer and schedule: mark the shoes in a heap of garments. In this folder:

trainer-train --config-dir conf experiment=shoes
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from trainer.data.image_sets import fashion_mnist

SHOES = (5, 7, 9)  # sandal, sneaker, ankle boot
SIDE, GARMENT_SIDE, GARMENTS_PER_SCENE = 48, 28, 3


def scenes(path: str | None, split: str, size: int) -> TensorDataset:
    """Fashion-MNIST garments dropped on top of each other, and masks of what is visible of the shoes.

    No garment is in two splits: `val` is held out of the training images, and `test` has the test images.
    """
    source = getattr(fashion_mnist(path, crop_padding=0, flip=False, mean=[0.0], std=[1.0]), split)
    generator = torch.Generator().manual_seed(0)
    images, masks = torch.zeros(size, 1, SIDE, SIDE), torch.zeros(size, SIDE, SIDE, dtype=torch.uint8)
    for image, mask in zip(images, masks, strict=True):
        for index in torch.randint(len(source), (GARMENTS_PER_SCENE,), generator=generator).tolist():
            (garment,), label = source[index]  # (28, 28)
            top, left = torch.randint(SIDE - GARMENT_SIDE + 1, (2,), generator=generator).tolist()
            window = slice(top, top + GARMENT_SIDE), slice(left, left + GARMENT_SIDE)
            is_cloth = garment > 0.05
            image[0][window][is_cloth] = garment[is_cloth]
            mask[window][is_cloth] = int(label) in SHOES
    return TensorDataset(images, masks)


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """GroupNorm, because BatchNorm's statistics would depend on how a batch is split."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.SiLU())


class UNet(nn.Module):
    """Halves the picture three times, and on the way back up adds what each scale saw."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [
                layer(1, width, stride=2),  # (B, width, 24, 24)
                nn.Sequential(layer(width, 2 * width, stride=2), layer(2 * width, 2 * width)),  # 12 × 12
                nn.Sequential(layer(2 * width, 4 * width, stride=2), layer(4 * width, 4 * width)),  # 6 × 6
            ]
        )
        self.up = nn.ModuleList([layer(4 * width, 2 * width), layer(2 * width, width)])
        self.head = nn.Sequential(layer(width, width), nn.Conv2d(width, 4, 1), nn.PixelShuffle(2))

    def forward(self, hidden: Tensor) -> Tensor:
        scales = []
        for down in self.down:
            scales.append(hidden := down(hidden))
        for up, finer in zip(self.up, reversed(scales[:-1]), strict=True):
            hidden = F.interpolate(up(hidden), scale_factor=2) + finer
        return self.head(hidden)  # (B, 1, 48, 48): the logit of "shoe"


class Overlays:
    """A hook that logs eight scenes, below them the true shoes in green, and below those the predicted ones in red."""

    def __init__(self, dataset: TensorDataset) -> None:
        self.images, self.masks = dataset[:8]

    def after_evaluation(self, run: Any) -> None:
        predicted = run.model(self.images.to(run.device)).sigmoid().cpu()  # (8, 1, 48, 48)
        grey = self.images.expand(-1, 3, -1, -1)
        green, red = torch.tensor([[0.1, 0.9, 0.3], [1.0, 0.2, 0.1]])[..., None, None]  # (3, 1, 1) each
        rows = [grey, grey.lerp(green, 0.7 * self.masks[:, None]), grey.lerp(red, 0.7 * predicted)]
        run.log_image("shoes", torch.cat(rows))

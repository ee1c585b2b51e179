"""Your own model and data set. In this folder:

trainer-train --config-dir conf model=spiral_net data=spirals task=classification optimizer.lr=0.03
"""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class Spirals(Dataset):
    """Points on three spiral arms, each labelled with its arm."""

    def __init__(self, size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % 3
        radius = 0.1 + torch.rand(size, generator=generator)
        angle = 2 * math.pi * self.labels / 3 + 5 * radius + 0.15 * torch.randn(size, generator=generator)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)  # (size, 2)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.labels[index]


class SpiralNet(nn.Sequential):
    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, num_classes)
        )

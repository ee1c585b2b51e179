"""`model=convnet`: a small, fast convolutional classifier."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from trainer.models._checks import MAX_DEPTH, check, check_image_model
from trainer.parallel.workarounds import image_memory_format, mend_average_pools

_HEAD_GRID = 4


class ConvNet(nn.Module):
    """One block for each entry of `channels`, each halving the image, then a linear head on a coarse grid."""

    capturable = True

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        image_size: int,
        channels: Sequence[int] = (32, 64, 128),
        convs_per_block: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_image_model(num_classes, in_channels, image_size)
        check.count_list("channels", channels)
        check.whole("convs_per_block", convs_per_block, high=MAX_DEPTH)
        check.fraction("dropout", dropout)
        widths = zip([in_channels, *channels], channels, strict=False)
        self.blocks = nn.Sequential(*(_block(before, after, convs_per_block) for before, after in widths))
        side = math.ceil(image_size / 2 ** len(channels))
        cell = math.ceil(side / _HEAD_GRID)
        self.pool = nn.AvgPool2d(cell, ceil_mode=True) if cell > 1 else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels[-1] * math.ceil(side / cell) ** 2, num_classes)
        mend_average_pools(self)
        self.to(memory_format=image_memory_format())

    def forward(self, images: Tensor) -> Tensor:
        features = self.pool(self.blocks(images))  # (B, C, G, G)
        # In the order that channels_last already has, so that nothing is copied.
        return self.head(self.dropout(features.permute(0, 2, 3, 1).flatten(1)))  # (B, classes)


def _block(in_channels: int, channels: int, convs: int) -> nn.Sequential:
    # Pooling straight after the first convolution leaves a quarter of the values for all that follows.
    block = nn.Sequential(
        nn.Conv2d(in_channels, channels, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.BatchNorm2d(channels),
        nn.ReLU(inplace=True),
    )
    for _ in range(convs - 1):
        block.append(nn.Conv2d(channels, channels, 3, padding=1, bias=False))
        block.append(nn.BatchNorm2d(channels))
        block.append(nn.ReLU(inplace=True))
    return block

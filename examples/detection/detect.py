"""torchvision's RetinaNet finds garments on a canvas, and torchmetrics gives its mAP. In this folder:

trainer-train --config-dir conf experiment=garments
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import masks_to_boxes
from torchvision.utils import draw_bounding_boxes

from trainer.data.image_sets import fashion_mnist

SIDE = 64  # of a canvas, which has four cells
KINDS = ("top", "trousers", "shoe", "bag")
KIND_OF_CLASS = (0, 1, 0, 0, 0, 2, 0, 2, 3, 2)


class Scenes(Dataset):
    """Each scene has one to four garments of several sizes, with their boxes."""

    def __init__(self, path: str | None, split: str, size: int) -> None:
        garments = fashion_mnist(path=path, crop_padding=0, flip=False, mean=[0.0], std=[1.0])
        self.garments, self.size = getattr(garments, split), size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, dict[str, Tensor]]:
        generator, layers, labels = torch.Generator().manual_seed(index), [], []

        def draw(high: int) -> int:
            return int(torch.randint(high, (), generator=generator))

        for cell in torch.randperm(4, generator=generator)[: 1 + draw(4)].tolist():
            image, label = self.garments[draw(len(self.garments))]
            side = 20 + draw(13)
            top, left = (SIDE // 2 * half + draw(SIDE // 2 - side + 1) for half in divmod(cell, 2))
            image = F.interpolate(image[None], (side, side), mode="bilinear")[0, 0]
            layers.append(F.pad(image, (left, SIDE - side - left, top, SIDE - side - top)))
            labels.append(KIND_OF_CLASS[label])
        stacked = torch.stack(layers)  # (garments, SIDE, SIDE)
        boxes = masks_to_boxes(stacked > 0.05) + torch.tensor([0, 0, 1, 1])  # (garments, 4)
        return stacked.sum(0, keepdim=True), {"boxes": boxes, "labels": torch.tensor(labels)}


def collate(samples: list[tuple[Tensor, dict]]) -> tuple[list[Tensor], list[dict]]:
    return [image for image, _ in samples], [target for _, target in samples]


def retinanet(width: int) -> RetinaNet:
    """On a small backbone with one feature map, at an eighth of the image's size."""
    sizes = [(1, width // 2, 2), (width // 2, width, 2), (width, width, 1), (width, width, 2)]
    backbone: Any = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.GroupNorm(4, b), nn.ReLU()) for a, b, stride in sizes)
    )
    backbone.out_channels = width
    anchors = AnchorGenerator(sizes=((18, 26),), aspect_ratios=((0.5, 1.0, 2.0),))
    inputs = {"min_size": SIDE, "max_size": SIDE, "image_mean": [0.0], "image_std": [1.0]}
    return RetinaNet(backbone, len(KINDS), anchor_generator=anchors, detections_per_img=20, **inputs)


def detection(model: nn.Module, batch: tuple[list[Tensor], list[dict]], context: Any) -> tuple[Tensor, int, dict]:
    """torchvision's detectors return losses in training, and boxes in evaluation."""
    images, targets = batch
    if not context.training:
        context.collect(preds=model(images), target=targets)
        return images[0].new_zeros(()), len(images), {}
    losses = {name: mean * len(images) for name, mean in model(images, targets).items()}  # each is a mean over images
    return sum(losses.values()), len(images), losses


class Pictures:
    """A hook that draws what the model finds in some held-out scenes."""

    def __init__(self, scenes: Scenes) -> None:
        self.images = [scenes[index][0] for index in range(8)]

    def after_evaluation(self, run: Any) -> None:
        drawn = []
        for image, found in zip(self.images, run.model([image.to(run.device) for image in self.images]), strict=True):
            boxes, labels = (found[name][found["scores"] > 0.5].cpu() for name in ("boxes", "labels"))
            picture = F.interpolate(image[None], scale_factor=2)[0].expand(3, -1, -1)
            names = [KINDS[label] for label in labels]
            drawn.append(draw_bounding_boxes(picture, 2 * boxes, names, "orange") if names else picture)
        run.log_image("found", torch.stack(drawn))

"""Learns features without labels by self-distillation, as DINO does (Caron et al., arXiv 2104.14294). In this folder:

trainer-train --config-dir conf experiment=dino hydra.run.dir=runs/dino
trainer-export runs/dino teacher.safetensors --module task.teacher

Labels serve only to score the teacher's features, by each held-out image's nearest neighbours.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.tasks import WholeBatch


class Network(nn.Module):
    def __init__(self, width: int, size: int, prototypes: int) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.GroupNorm(4, outputs), nn.GELU())

        self.stages = nn.Sequential(stage(1, width), stage(width, 2 * width), stage(2 * width, 4 * width))
        self.features = nn.Sequential(nn.Flatten(), nn.Linear(4 * width * 4 * 4, size), nn.LayerNorm(size))
        self.head = nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size // 2))
        self.last_layer = nn.Parameter(torch.randn(prototypes, size // 2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features (B, size), and their cosines with the prototypes (B, prototypes)."""
        features = self.features(self.stages(images))
        return features, F.normalize(self.head(features)) @ F.normalize(self.last_layer).T


def view(images: Tensor, context: Any) -> Tensor:
    """A random crop, mirrored by chance and of another brightness."""
    zoom, x, y, mirror, gain = context.rand(5).unbind(1)  # each (B,)
    scale, zero = 1 - 0.3 * zoom, torch.zeros_like(zoom)
    rows = [scale * (mirror - 0.5).sign(), zero, 0.3 * (x - 0.5), zero, scale, 0.3 * (y - 0.5)]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False) * (0.5 + gain).view(-1, 1, 1, 1)


class Dino(WholeBatch):
    """The student predicts, from one view, what the teacher makes of the other. The centre is of the whole batch."""

    centre: Tensor

    def __init__(self, model: Network, temperature: float, momentum: float) -> None:
        super().__init__()
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.temperature, self.momentum = temperature, momentum  # the teacher's; both follow ramps
        self.register_buffer("centre", torch.zeros(len(model.last_layer)))

    def encode(self, model: nn.Module, batch: tuple[Tensor, Tensor], context: Any) -> dict[str, Tensor]:
        images, labels = batch
        if context.collecting:
            context.collect(features=self.teacher(images)[0], labels=labels)
        views = torch.stack([view(images, context), view(images, context)], 1).flatten(0, 1)  # (2 B, 1, 28, 28)
        student, teacher = (network(views)[1].unflatten(0, (-1, 2)) for network in (model, self.teacher))
        return {"student": student, "teacher": teacher}  # each (B, 2, prototypes)

    def loss(self, model: nn.Module, rows: dict[str, Tensor], context: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        targets = ((rows["teacher"] - self.centre) / self.temperature).softmax(2)
        losses = -(targets.flip(1) * (rows["student"] / 0.1).log_softmax(2)).sum(2).mean(1)  # (B,)
        if context.training:
            self.centre.lerp_(rows["teacher"].float().mean((0, 1)), 0.1)
        return losses.sum(), len(losses), {}

    def finalize(self, means: dict[str, float], collected: dict[str, Tensor]) -> dict[str, Tensor]:
        features, labels = F.normalize(collected["features"]), collected["labels"]
        nearest = (features @ features.T).fill_diagonal_(-1).topk(10).indices  # (N, 10)
        return {"knn_accuracy": (labels[nearest].mode().values == labels).float().mean()}


class FollowTheStudent:
    """A hook that moves the teacher."""

    def after_update(self, run: Any) -> None:
        for teacher, student in zip(run.task.teacher.parameters(), run.model.parameters(), strict=True):
            teacher.lerp_(student, 1 - run.task.momentum)

"""Matches garments with captions, as CLIP does (Radford et al., arXiv 2103.00020). In this folder:

trainer-train --config-dir conf experiment=clip

It is never given a class number to predict. `val/zero_shot` asks which bare class name lies nearest to each image.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.tasks import WholeBatch

NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
SHADES, SIZES = ["black", "dark", "grey", "pale", "white"], ["tiny", "small", "medium", "large", "huge"]
WORDS = ["", *NAMES, *SHADES, *SIZES]  # the first is padding


def captions(images: Tensor, labels: Tensor) -> Tensor:
    """Stands in for people's captions, such as "dark small sneaker": (B, 3) word numbers, from pixels of 0 to 1."""
    is_cloth = (images > 0.05).flatten(1)  # (B, 784)
    brightness = images.flatten(1).sum(1) / is_cloth.sum(1).clamp(min=1)
    shade, size = ((6 * value - 1).long().clamp(0, 4) for value in (brightness, is_cloth.float().mean(1)))
    return torch.stack([WORDS.index(SHADES[0]) + shade, WORDS.index(SIZES[0]) + size, 1 + labels], 1)


class TwoTowers(nn.Module):
    def __init__(self, width: int, size: int, dropout: float) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.GELU())

        self.stages = nn.Sequential(stage(1, width), stage(width, 2 * width), stage(2 * width, 4 * width))
        self.image_head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(4 * width * 4 * 4, size))
        self.words = nn.Embedding(len(WORDS), size, padding_idx=0)
        self.text_head = nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size))
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))  # the learned temperature

    def see(self, images: Tensor) -> Tensor:
        return F.normalize(self.image_head(self.stages(images)))  # (B, 1, 28, 28) to (B, size)

    def read(self, words: Tensor) -> Tensor:
        return F.normalize(self.text_head(self.words(words).sum(1)))  # (B, T) to (B, size)


class Clip(WholeBatch):
    """Every caption of the effective batch is a negative for every image, whatever `train.batch_size` is."""

    def __init__(self, word_dropout: float) -> None:
        super().__init__()
        self.word_dropout = word_dropout

    def encode(self, model: Any, batch: tuple[Tensor, Tensor], context: Any) -> dict[str, Tensor]:
        images, labels = batch
        words = captions(images, labels)  # (B, 3)
        is_left_out = F.pad(context.rand(2) < self.word_dropout, (0, 1))  # people do not always say a shade or a size
        return {"image": model.see(images), "text": model.read(words.masked_fill(is_left_out, 0)), "label": labels}

    def loss(self, model: Any, rows: dict[str, Tensor], context: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        logits = model.log_scale.exp().clamp(max=100) * rows["image"] @ rows["text"].T  # (B, B)
        pairs = torch.arange(len(logits), device=logits.device)
        loss = (F.cross_entropy(logits, pairs, reduction="sum") + F.cross_entropy(logits.T, pairs, reduction="sum")) / 2
        if context.training:
            return loss, len(pairs), {}
        names = model.read(1 + torch.arange(len(NAMES), device=logits.device)[:, None])  # (classes, size)
        return loss, len(pairs), {"zero_shot": ((rows["image"] @ names.T).argmax(1) == rows["label"]).sum()}

"""An autoencoder whose blur a discriminator sharpens, as in RAEv2's first stage. In this folder:

trainer-train --config-dir conf experiment=autoencoder
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from trainer.data.image_sets import fashion_mnist


def garments(path: str | None, split: str, classes: list[int]) -> TensorDataset:
    """The Fashion-MNIST images of some classes, with pixels from 0 to 1."""
    source = getattr(fashion_mnist(path, crop_padding=0, flip=False, mean=[0.0], std=[1.0]), split)
    return TensorDataset(torch.stack([image for image, label in source if int(label) in classes]))


def downsampler(width: int) -> nn.Sequential:
    """From (B, 1, 28, 28) to (B, 2 × width, 7, 7)."""
    return nn.Sequential(nn.Conv2d(1, width, 4, 2, 1), nn.SiLU(), nn.Conv2d(width, 2 * width, 4, 2, 1), nn.SiLU())


class Autoencoder(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        features = 2 * width * 7 * 7
        self.encoder = nn.Sequential(downsampler(width), nn.Flatten(), nn.Linear(features, size), nn.LayerNorm(size))
        self.decoder = nn.Sequential(
            nn.Linear(size, features),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.SiLU(),
            nn.Conv2d(2 * width, 4 * width, 3, padding=1),
            nn.PixelShuffle(2),  # (B, width, 14, 14)
            nn.SiLU(),
            nn.Conv2d(width, 4, 3, padding=1),
            nn.PixelShuffle(2),  # (B, 1, 28, 28)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(self.encoder(images))


class Discriminator(nn.Module):
    """Judges patches by their fine detail, which is what a squared error leaves out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(downsampler(width), nn.Conv2d(2 * width, 1, 3))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(16 * (images - F.avg_pool2d(images, 3, 1, 1)))  # (B, 1, 5, 5): logits of "real"


class Adversarial(nn.Module):
    """`main` trains the autoencoder, and the phase `critic` trains the discriminator."""

    def __init__(self, width: int, latent_noise: float, adversarial_weight: float, start_step: int) -> None:
        super().__init__()
        self.discriminator = Discriminator(width)
        self.latent_noise, self.adversarial_weight, self.start_step = latent_noise, adversarial_weight, start_step

    def forward(self, model: Autoencoder, batch: list[Tensor], context: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        (images,) = batch
        latents = model.encoder(images)  # (B, size)
        if context.training:  # a decoder that has seen noise can also decode a generative model's imperfect latents
            latents = latents + self.latent_noise * context.rand(1) * context.randn(latents.shape[1])
        decoded = model.decoder(latents)  # (B, 1, 28, 28)

        if context.phase == "critic":
            real, fake = self.discriminator(images), self.discriminator(decoded)
            accuracy = total((real > 0).float() + (fake < 0).float()) / 2
            return total(F.softplus(-real) + F.softplus(fake)), len(images), {"accuracy": accuracy}

        loss = total((decoded - images).square())
        metrics = {"mse": loss, "edges": edges(decoded), "real_edges": edges(images)}
        if context.training and context.step >= self.start_step:
            metrics["adversarial"] = total(F.softplus(-self.discriminator(decoded)))
            loss = loss + self.adversarial_weight * metrics["adversarial"]
        return loss, len(images), metrics

    def finalize(self, means: dict[str, float]) -> dict[str, float]:
        return {"sharpness": means["edges"] / means["real_edges"]}


def total(values: Tensor) -> Tensor:
    """The sum over the images of each one's mean."""
    return values.flatten(1).mean(1).sum()


def edges(images: Tensor) -> Tensor:
    """The squared difference between neighbouring pixels, which blur takes away."""
    return total(images.diff(dim=2).square()) + total(images.diff(dim=3).square())


class Reconstructions:
    """A hook that logs rows of eight held-out images, each above what the EMA weights make of it."""

    def __init__(self, datasets: list[TensorDataset]) -> None:
        self.rows = [row for dataset in datasets for row in dataset.tensors[0][:16].split(8)]

    def after_evaluation(self, run: Any) -> None:
        rows = [row.to(run.device) for row in self.rows]
        run.log_image("reconstructions", torch.cat([part for row in rows for part in (row, run.ema_model(row))]))
